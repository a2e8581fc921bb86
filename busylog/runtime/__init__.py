"""The cold side: the bus thread, its workers, and how they end."""
