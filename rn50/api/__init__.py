"""The Python API. Its functions are reached as `rn50.train` and so on.

A `config` is a `Config`, a config file or a bundled name. An override is a key with `__` for each
dot, such as `data__path`. A failure raises `rn50.errors.RunError`, or a subclass of it.
"""

from rn50 import paths
from rn50.startup import environment

# Both must come before this package's modules import JAX, TensorFlow or `input_pipeline`.
environment.set_defaults()
paths.import_own_input_pipeline()
