"""All that runs on the caller's thread. Nothing here waits for a device or a subscriber.

Large libraries are imported here too, at their first use: a fork during another thread's import can hang.
"""
