"""Brings what a script says to people into its run."""
