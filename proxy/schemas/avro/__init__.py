"""Avro schemas. Requires the extra `avro`."""
