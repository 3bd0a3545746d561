"""Puts a route behind a live exchange and takes it out again: `attach` and `detach`."""
