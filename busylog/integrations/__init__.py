"""Adapters through which other frameworks log to busylog. Each one is optional."""
