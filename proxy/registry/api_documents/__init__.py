"""Extracts message types from AsyncAPI and OpenAPI documents."""
