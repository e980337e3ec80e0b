"""Hands a `Config` from a notebook or a script to a run's own processes, its functions included."""

import contextlib
import functools
import inspect
import pickle
import textwrap
from pathlib import Path

import cloudpickle

from rn50.config import Config, local_imports, settings
from rn50.errors import InputError

_PICKLE = "config.pickle"
_FILE = '''"""Loads a `Config` that was made in Python. Its functions are shown for the record."""

from rn50.config import serialization

{sources}

def get_config():
    return serialization.read(__file__)
'''


def write(config: Config, folder: Path) -> Path:
    """Writes a config file in that folder, which gives this config while the folder lasts."""
    functions = settings.own_code(config)
    for entry in functions:
        _pickled(entry.key, entry.value)
    places = [*local_imports.folders, Path.cwd()], local_imports.config_files
    content = places, _pickled("The config", config)
    (folder / _PICKLE).write_bytes(pickle.dumps(content))
    sources = "".join(f"{entry.key}:\n{_source(entry.value)}" for entry in functions)
    path = folder / "from_python.py"
    path.write_text(_FILE.format(sources=textwrap.indent(sources, "# ")), "utf-8")
    return path


def read(file: str) -> Config:
    """The config that `write` left beside that file."""
    path = Path(file).with_name(_PICKLE)
    if not path.exists():
        raise InputError("This is only the record of a config made in Python. Run that again.")
    places, pickled = pickle.loads(path.read_bytes())
    local_imports.add(*places)
    return pickle.loads(pickled)


def _pickled(name: str, value: object) -> bytes:
    try:
        return cloudpickle.dumps(value)
    except Exception as error:  # An object's own methods decide how it is pickled.
        raise InputError(
            f"{name} cannot be sent to the run's processes: {error}. Have it refer to no open "
            "file, lock or connection, or put it in a config file."
        ) from error


def _source(code: object) -> str:
    """As much of its source as Python can find. Of a notebook's class, that is the methods."""
    if isinstance(code, dict | list | tuple):
        return "".join(map(_source, code.values() if isinstance(code, dict) else code))
    if isinstance(code, functools.partial):
        return _source(code.func)
    with contextlib.suppress(OSError, TypeError):
        return inspect.getsource(code)  # type: ignore[arg-type]
    methods = vars(code).values() if inspect.isclass(code) else ()
    return "".join(_source(method) for method in methods if inspect.isfunction(method))
