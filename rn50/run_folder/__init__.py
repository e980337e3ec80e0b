"""A run folder: what it has saved, who owns it, and its checkpoints, manifest and metrics."""
