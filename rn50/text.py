"""Names come from other people's files. These keep them plain text wherever they are shown."""

import re

_CONTROL = "\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff"


def printable(message: str) -> str:
    """With no character that could steer a terminal, or that has no encoding."""
    return re.sub(f"[{_CONTROL}]", _escaped, message)


def inline(name: str) -> str:
    """The same, and on one line."""
    return re.sub(f"[\t\n{_CONTROL}]", _escaped, name)


def cell(name: str) -> str:
    """For a CSV file, whose cells a spreadsheet would take for formulas."""
    return "'" * name.lstrip().startswith(("=", "+", "-", "@")) + inline(name)


def _escaped(character: re.Match[str]) -> str:
    return ascii(character[0])[1:-1]
