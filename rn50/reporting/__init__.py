"""What a run shows and records: the console, the log, `metrics.jsonl` and TensorBoard."""
