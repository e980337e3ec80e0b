"""How a job never hangs. Other code sees it only through `job`.

Each process forks into a `supervisor` and its `worker`. The supervisors connect to the `arbiter` in
process 0, which decides how the job ends. After a loss, `regrouping` lets the rest go on.
"""
