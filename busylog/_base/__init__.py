"""Plumbing. Nothing here knows of a run."""
