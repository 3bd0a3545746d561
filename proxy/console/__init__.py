"""The web console and its JSON API, over the dead-letter service."""
