"""A module for each command. Its `run` takes what `rn50.cli` has checked, and does the work."""
