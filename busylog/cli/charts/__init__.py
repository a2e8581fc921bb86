"""`lines` works out what a chart shows. `terminal` and `figure` draw it."""
