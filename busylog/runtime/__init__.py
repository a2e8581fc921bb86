"""Runs an attempt from open to close: its session, the bus's loop, and exits, signals and forks."""
