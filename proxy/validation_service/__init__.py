"""Asynchronous validation with a time limit."""
