"""Reads accelerators without waiting for them: pinned slots, fences, and the check that they work."""
