"""Writes `requirements.txt`: rn50's dependencies and theirs, in the versions that are installed.

python -m scripts.pin_requirements
"""

import importlib.metadata
import tomllib
from collections.abc import Iterable
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
_HEADER = """\
# The versions that CI tests, on Python 3.11 and x86-64, with JAX's CUDA 12 wheels for a GPU.
# `make pin` writes this file. pyproject.toml has the ranges, and the extras for other cards.
"""


def declared() -> list[Requirement]:
    """The dependencies in `pyproject.toml`."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    return list(map(Requirement, project["dependencies"]))


def closure(requirements: Iterable[Requirement]) -> set[str]:
    """The names of those packages that apply here, and of all that they need in turn."""
    found: set[tuple[str, str]] = set()
    pending = [(requirement, "") for requirement in requirements]
    while pending:
        requirement, wanted_for = pending.pop()
        if requirement.marker and not requirement.marker.evaluate({"extra": wanted_for}):
            continue
        name = canonicalize_name(requirement.name)
        for extra in {"", *requirement.extras}:
            if (name, extra) not in found:
                found.add((name, extra))
                pending += [
                    (Requirement(r), extra) for r in importlib.metadata.requires(name) or ()
                ]
    return {name for name, _ in found}


if __name__ == "__main__":
    names = sorted(closure(declared()) - {"pip", "setuptools", "wheel"})
    lines = (f"{n}{'[cuda12]' * (n == 'jax')}=={importlib.metadata.version(n)}\n" for n in names)
    (ROOT / "requirements.txt").write_text(_HEADER + "".join(lines))
