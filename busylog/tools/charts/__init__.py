"""`request` and `lines` work out what a chart shows. `terminal` and `figure` draw it."""
