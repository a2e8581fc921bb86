"""What the commands do. `busylog.cli` has their options, and prints what they find."""
