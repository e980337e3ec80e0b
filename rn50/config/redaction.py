"""Keeps tokens and passwords out of all that a run stores or shows of its settings."""

import functools
import re
import shlex
from collections.abc import Callable, Sequence
from typing import Any

HIDDEN = "<hidden>"

# These are for names whose words are in lower case, with _ between.
_PASSWORD = re.compile(r"secret|passw(or)?d|passphrase")  # It may be a number.
_SECRET_NAME = re.compile(
    r"credential|webhook|authorization|(token|apikey|(^|_)(key|auth|pass|pwd))s?(_(str|value))?$"
)
_DOUBTFUL_NAME = re.compile(  # Such as `token_wandb`, but also `token_mixer`.
    r"(token|key|jwt|bearer|cookie|signature|(^|_)(auth|pat|sig|dsn))s?(?![a-z])"
)
_WORD = re.compile(r"([A-Za-z]?[a-z]{0,14}|[A-Z]{1,4})\d{0,4}")  # Such as `block4` or `CLS`.
_SHORTEST_SECRET = 6
_ARGUMENT = re.compile(r"""(\w+)(=|['"]: ['"])([^,&()'"]+)""")  # Of a call, a dict or a URL.
_PLAIN_VALUE = re.compile(r"[-\d.e]+|True|False|None")
_SECRET_TEXT = re.compile(
    r"(?<=://)[^/@\s]+(?=@)|(?<=Bearer )[^\s,'\"]+"
    r"|\b(hf_|sk-|ghp_|github_pat_|xox.-|eyJ)[\w.-]{16,}"
    r"|(?:(?<=slack\.com/services/)|(?<=/webhooks/))[\w/-]+"
)
_OPAQUE = re.compile(r"\b(?=[A-Za-z]*\d)(?=\d*[A-Za-z])[A-Za-z\d]{16,}")


def hidden(name: str, value: Any) -> Any:
    """A setting's value, without any text that its name or its own form marks as a secret."""
    if isinstance(value, list):
        return [hidden(name, item) for item in value]
    if isinstance(value, dict):
        return {key: hidden("", item) for key, item in value.items()}
    if type(value) is int and _PASSWORD.search(_words(name)):
        return HIDDEN
    if not isinstance(value, str) or not value:
        return value
    if _is_secret(name, value):
        return HIDDEN

    def argument(found: re.Match[str]) -> str:
        is_hidden = _is_secret(found[1], found[3]) and not _PLAIN_VALUE.fullmatch(found[3])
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


def message(text: str, function: Callable[..., object]) -> str:
    """The text of a function's error, without its bound arguments and what looks like a token."""
    partial = functools.partial(function)  # This takes over the arguments of one that is already.
    for bound in (*partial.args, *partial.keywords.values()):
        if isinstance(bound, str) and len(bound) >= _SHORTEST_SECRET:
            text = text.replace(bound, HIDDEN)
    return _OPAQUE.sub(HIDDEN, hidden("", text))


def _is_secret(name: str, value: str) -> bool:
    words = _words(name)
    is_readable = all(map(_WORD.fullmatch, re.split(r"[\W_]", value)))
    is_likely = _DOUBTFUL_NAME.search(words) and not is_readable
    return bool(_PASSWORD.search(words) or _SECRET_NAME.search(words) or is_likely)


def _words(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|\W", "_", name).lower()
