"""Encodes media once, for every subscriber."""
