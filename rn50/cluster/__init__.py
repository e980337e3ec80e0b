"""Processes and devices: who runs where, and how a job ends when something breaks.

Each task is a `supervisor` and its `worker`. The supervisors meet at a `hub` in process 0, which
decides how the job ends. A worker sees all of this as `peers.Peers`.
Only `runtime` and `probe` import JAX, and no supervisor imports them.
"""
