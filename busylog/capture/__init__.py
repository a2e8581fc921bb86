"""The hot side: all that runs on the caller's thread. Nothing here waits for a device or a subscriber."""
