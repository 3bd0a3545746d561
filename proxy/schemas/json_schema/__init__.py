"""The JSON Schema language."""
