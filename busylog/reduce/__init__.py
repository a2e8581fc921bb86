"""Averages over steps and over ranks."""
