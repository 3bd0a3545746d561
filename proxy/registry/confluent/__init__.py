"""The client for Confluent-compatible schema registries."""
