"""The cold side: the life of a session, the bus's loop, and exits, signals and forks."""
