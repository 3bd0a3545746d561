"""Schema languages: compilation, validation, masking and compatibility. No I/O."""
