"""Times each command at a usual input size and at ten times that size."""
