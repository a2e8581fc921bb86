"""Takes a running process's vital signs. Each bus has one thread for that, which owns all of this."""
