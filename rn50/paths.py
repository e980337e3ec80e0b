"""Where rn50 keeps its caches and finds the files that it ships, and what is no path."""

import importlib
import os
import re
import sys
from pathlib import Path

import platformdirs

from rn50.buckets.paths import is_in_bucket
from rn50.errors import InputError

PACKAGE = Path(__file__).resolve().parent

DEMO_DATA = PACKAGE / "demo_data"

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+:/")  # `Path` leaves only one of the two slashes.


def bundled_configs() -> dict[str, Path]:
    """The shipped config files by name. A wheel has them in the package, a checkout beside it."""
    folder = PACKAGE / "configs"
    if not folder.is_dir():
        folder = PACKAGE.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.py"))}


def cache_dir(kind: str) -> Path:
    """The folder for one kind of cache. It may not exist yet, and may not be writable."""
    root = os.environ.get("RN50_CACHE") or platformdirs.user_cache_dir("rn50")
    refuse_url(root, "The cache folder ")
    return Path(os.path.expanduser(root)).absolute() / kind


def refuse_url(typed: str, what: str = "", unless_bucket: bool = False) -> None:
    """Raises `InputError` for a URL, which would pass for a local folder such as `https:`."""
    if not _URL.match(typed) or (unless_bucket and is_in_bucket(typed)):
        return
    local = f" For the local {os.path.abspath(typed)}, give that path." * os.path.lexists(typed)
    remedy = "Give a path, or s3:// or gs://." if unless_bucket else "Give a path on this machine."
    raise InputError(f"{what}{typed} is a URL that rn50 cannot use there. {remedy}{local}")


def import_own_input_pipeline() -> None:
    """Imports rn50's `input_pipeline` before a namesake, such as Flax's example has, can be."""
    sys.path.insert(0, str(PACKAGE.parent))
    try:
        found = importlib.import_module("input_pipeline")
    finally:
        del sys.path[0]
    if not hasattr(found, "__path__"):
        raise InputError(
            f"{found.__file__} has been imported under the name of rn50's own input_pipeline. "
            "Rename it, or use rn50 from another program."
        )
