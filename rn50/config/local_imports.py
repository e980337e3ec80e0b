"""Lets a config file import the modules beside it, and says which files a config came from."""

import contextlib
import importlib.abc
import os
import sys
from collections.abc import Iterable, Iterator
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

_OURS = ("input_pipeline", "rn50")

# Of the config that was last loaded. There are several if it is built on other config files.
folders: list[Path] = []
config_files: list[Path] = []
_running: list[Path] = []


class _Finder(importlib.abc.MetaPathFinder):
    """Looks in the `folders` once every other finder has failed.

    On `sys.path`, a file such as `nvidia.py` would hide an installed package of its name.
    """

    def __init__(self) -> None:
        self.found: set[str] = set()

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if path or not (spec := PathFinder.find_spec(name, list(map(str, folders)))):
            return None
        self.found.add(name)
        return spec


_finder = _Finder()


@contextlib.contextmanager
def running(config_file: Path) -> Iterator[None]:
    """Makes the modules beside that file importable, also afterwards: functions may import late.

    Those of an earlier config are forgotten. They may have the same names, or have been edited.
    """
    if not _running:
        for name in [name for name in sys.modules if name.partition(".")[0] in _finder.found]:
            del sys.modules[name]
        for earlier in (_finder.found, folders, config_files):
            earlier.clear()
    add([config_file.resolve().parent], [config_file.resolve()])
    _running.append(config_file)
    try:
        yield
    finally:
        _running.pop()


def add(more_folders: Iterable[Path], more_files: Iterable[Path]) -> None:
    """Counts those among the `folders` and the `config_files`."""
    folders.extend(more_folders)
    config_files.extend(more_files)
    if _finder not in sys.meta_path:
        sys.meta_path.append(_finder)


def used() -> dict[str, Path]:
    """The config files, and what has been imported from their folders, by a name in one folder."""
    paths = [(path.name, path) for path in config_files]
    prefixes = [os.path.join(folder, "") for folder in folders]
    for name, module in list(sys.modules.items()):
        file = str(getattr(module, "__dict__", {}).get("__file__"))  # Asking may wake a lazy one.
        top = name.partition(".")[0]
        for prefix in prefixes if file.endswith(".py") and top not in _OURS else ():
            # A virtual environment may lie in the folder too, but its modules are named otherwise.
            if file.startswith((f"{prefix}{top}.", f"{prefix}{top}/")):
                paths.append((file.removeprefix(prefix), Path(file)))
    found: dict[str, Path] = {}
    for name, path in paths:
        if found.setdefault(name, path) != path:
            found[f"{path.parent.name}/{name}"] = path
    return found
