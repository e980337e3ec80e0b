"""Builds HTML in which whatever is not itself an element is escaped."""

import html
from collections.abc import Iterable, Sequence

from rn50 import text


class Html(str):
    """Markup that is safe as it is."""


def tag(name: str, /, *children: object, **attributes: object) -> Html:
    """`class_` gives `class`, and `text_anchor` gives `text-anchor`."""
    pairs = (
        f' {key.rstrip("_").replace("_", "-")}="{_escaped(v)}"' for key, v in attributes.items()
    )
    return Html(f"<{name}{''.join(pairs)}>{''.join(map(_escaped, children))}</{name}>")


def table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> Html:
    head = [tag("tr", *(tag("th", cell) for cell in header))] if header else []
    body = (tag("tr", *(tag("td", cell) for cell in row)) for row in rows)
    return tag("div", tag("table", *head, *body), class_="wide")


def _escaped(value: object) -> str:
    return value if isinstance(value, Html) else html.escape(text.printable(str(value)))
