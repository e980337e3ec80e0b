"""Text for people: numbers with their units, and names from other people's files kept plain."""

import re

_CONTROL = "\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff"


def printable(message: str) -> str:
    """The message with an escape for each character that could steer a terminal, or is invalid."""
    return re.sub(f"[{_CONTROL}]", _escaped, message)


def inline(name: str) -> str:
    """The name as `printable` gives it, and on one line."""
    return re.sub(f"[\t\n{_CONTROL}]", _escaped, name)


def cell(name: str) -> str:
    """The name as a cell of a CSV file, quoted where a spreadsheet would take it for a formula."""
    return "'" * name.lstrip().startswith(("=", "+", "-", "@")) + inline(name)


def duration(seconds: float) -> str:
    """A time for people, such as "2 h 5 min" or "40 s"."""
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min" if minutes else f"{seconds} s"


def count_of(number: int, noun: str) -> str:
    """A number with its noun, such as "1 class" or "1,000 classes"."""
    return f"{number:,} {noun}{'' if number == 1 else 'es' if noun.endswith('s') else 's'}"


def in_units(count: float) -> str:
    """A number of bytes, for people."""
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"


def _escaped(character: re.Match[str]) -> str:
    return ascii(character[0])[1:-1]
