"""Connections, topology and confirmed publishing."""
