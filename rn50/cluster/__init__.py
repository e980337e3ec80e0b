"""Facts about where a process runs: its launcher, its host and its GPUs. None of it imports JAX."""
