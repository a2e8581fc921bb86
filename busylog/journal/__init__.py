"""The run's record on disk. docs/dev/journal.md describes the format."""
