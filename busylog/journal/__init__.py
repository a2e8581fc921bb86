"""The run's record on disk. docs/journal.md describes the format."""
