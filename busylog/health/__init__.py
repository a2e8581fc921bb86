"""Processes' vital signs, and the verdict that is drawn from them. `live` takes them, and the rest reads."""
