"""Batches to a trained model. Read `step` and `loop` first."""
