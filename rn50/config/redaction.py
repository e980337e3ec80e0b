"""Keeps tokens and passwords out of all that a run stores or shows of its settings."""

import re
import shlex
from collections.abc import Sequence
from typing import Any

HIDDEN = "<hidden>"

_SECRET_NAME = re.compile(  # Of words in lower case, with _ between.
    r"secret|passw(or)?d|credential|webhook|(token|apikey|(^|_)(key|auth|pass|pwd))s?(_(str|value))?$"
    r"|authorization|passphrase"
)
_ARGUMENT = re.compile(r"""(\w+)(=|['"]: ['"])([^,&()'"]+)""")  # Of a call, a dict or a URL.
_PLAIN_VALUE = re.compile(r"[-\d.e]+|True|False|None")
_SECRET_TEXT = re.compile(
    r"(?<=://)[^/@\s]+(?=@)|(?<=Bearer )[^\s,'\"]+|\b(hf_|sk-|ghp_|xox.-)[\w-]{16,}"
)


def hidden(name: str, value: Any) -> Any:
    """A setting's value, without any text that its name or its own form marks as a secret."""
    if isinstance(value, list):
        return [hidden(name, item) for item in value]
    if isinstance(value, dict):
        return {key: hidden("", item) for key, item in value.items()}
    if not isinstance(value, str) or not value:
        return value
    if _is_secret(name):
        return HIDDEN

    def argument(found: re.Match[str]) -> str:
        is_hidden = _is_secret(found[1]) and not _PLAIN_VALUE.fullmatch(found[3])
        return found[1] + found[2] + (HIDDEN if is_hidden else hidden("", found[3]))

    return _SECRET_TEXT.sub(HIDDEN, _ARGUMENT.sub(argument, value))


def command(arguments: Sequence[str]) -> str:
    """A command line, with the values of its settings `hidden`."""
    shown = []
    for previous, argument in zip(["", *arguments], arguments, strict=False):
        name, equals, value = argument.partition("=")
        if name.startswith("--config."):
            argument = name + equals + hidden(name, value)
        elif re.fullmatch(r"--config\.[^=]+", previous) and not argument.startswith("--"):
            argument = hidden(previous, argument)
        shown.append(argument)
    return shlex.join(shown)


def _is_secret(name: str) -> bool:
    return bool(_SECRET_NAME.search(re.sub(r"(?<=[a-z])(?=[A-Z])|\W", "_", name).lower()))
