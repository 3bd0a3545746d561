"""Builds, starts and stops the components of `run`."""
