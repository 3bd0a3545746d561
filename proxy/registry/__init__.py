"""Schema sources and their caches."""
