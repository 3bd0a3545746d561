"""Metrics, logs and the HTTP endpoints."""
