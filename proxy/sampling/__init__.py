"""Collects sample payloads for `infer`, and writes the inferred schemas."""
