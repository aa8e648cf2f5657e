"""Pieces of device code and their descriptions that every architecture shares."""
