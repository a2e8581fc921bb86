"""Processes that add to a run that they don't own."""
