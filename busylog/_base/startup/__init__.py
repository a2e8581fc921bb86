"""`busylog run` puts this folder on the path of each Python that its command starts."""
