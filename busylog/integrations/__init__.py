"""Ways in from other frameworks. Each is optional, and uses only the public surface."""
