"""Configs: YAML files, merged over defaults."""
