"""From a config to a running JAX: choosing devices, and checking the host and the all-reduce."""
