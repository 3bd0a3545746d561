"""Compiles `.proto` files and reads descriptor sets, for every kind of registry."""
