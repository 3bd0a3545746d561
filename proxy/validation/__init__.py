"""Selects the schema of a message and validates its payload. No I/O."""
