"""Loads YAML configs, and merges them over defaults."""
