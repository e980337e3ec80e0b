"""Downloads a model's weights and their description from the Hugging Face hub."""

import contextlib
import json
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from rn50 import paths
from rn50.errors import InputError
from rn50.weights import descriptions

PREFIX = "hf:"


@contextlib.contextmanager
def downloaded(repository: str) -> Iterator[Path]:
    """Downloads a model, and gives the path of its weights. What is cached needs no network."""
    import huggingface_hub  # noqa: PLC0415
    from huggingface_hub import constants, errors, utils  # noqa: PLC0415

    if not sys.stderr.isatty():
        utils.disable_progress_bars()
    with contextlib.ExitStack() as stack:
        cache = paths.cache_dir("hub") if os.environ.get("RN50_CACHE") else None
        if not _can_write(cache or Path(constants.HF_HUB_CACHE)):
            cache = Path(stack.enter_context(tempfile.TemporaryDirectory()))

        def fetch(name: str) -> Path:
            return Path(huggingface_hub.hf_hub_download(repository, name, cache_dir=cache))

        try:
            about = json.loads(fetch(descriptions.FILES[0]).read_bytes())
            descriptions.model_settings(about, PREFIX + repository)  # Before the long download.
            path = fetch(descriptions.WEIGHTS)
            if "pretrained_cfg" not in about:
                fetch(descriptions.FILES[1])
        except InputError:
            raise
        except errors.RemoteEntryNotFoundError as error:
            raise InputError(
                f"{PREFIX}{repository} lacks {descriptions.WEIGHTS} or the JSON files that "
                "describe it. Download its weights yourself, and give that file."
            ) from error
        except Exception as error:  # The hub's client and its HTTP library have dozens.
            reason = re.split(r"\.\s|\n", f"{error} ".lstrip())[0].strip()
            raise InputError(
                f"Cannot get {PREFIX}{repository}: {reason}. Check the name, which is OWNER/NAME. "
                "On a node without the internet, first run rn50 export on one that has it."
            ) from error
        yield path


def _can_write(folder: Path) -> bool:
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return os.path.isdir(folder) and os.access(folder, os.W_OK)
