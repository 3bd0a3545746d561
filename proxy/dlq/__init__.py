"""Listing, inspecting, replaying, exporting and discarding dead letters."""
