"""Cells that hold several classes."""

import ast
import contextlib
import json
import re
from collections.abc import Callable, Collection, Iterable, Sequence

from input_pipeline.listing import Tag
from input_pipeline.options import flag

REMEDY = f"add {flag('multi_label')}"

_END = "\0"  # After each of a tag's classes. No cell or file name holds it.
_SEPARATORS = "|;,"
_COLLECTION = re.compile(r"\[.*\]|\{.*\}|\((.*,.*)?\)", re.DOTALL)
_ITEM = re.compile(r"""(?:np\.\w+\()?('(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|-?\d[\d.]*)\)?""")


def tag_of(classes: Iterable[str]) -> Tag:
    """The one tag that stands for those classes together."""
    return Tag("".join(name + _END for name in sorted(set(classes))) or _END)


def classes_of(tag: Tag) -> list[str]:
    """The classes that a tag stands for: an ordinary tag's own, or those given to `tag_of`."""
    return [name for name in (tag.name or str(tag.number)).split(_END) if name]


def as_cell(classes: Sequence[str]) -> str:
    """Those classes as a cell that `reader` gives back."""
    is_plain = all(re.fullmatch(r"\w[\w.-]*", name) for name in classes)
    return "|".join(classes) if is_plain else json.dumps(classes, ensure_ascii=False)


def reader(cells: Collection[str], by_spaces: bool = True) -> Callable[[str], list[str]]:
    """Gives a cell's classes: a list's items, or its parts by the separator that the column has."""
    plain = [cell for cell in cells if listed(cell) is None]
    separator = next((s for s in _SEPARATORS if any(s in cell for cell in plain)), None)

    def classes(cell: str) -> list[str]:
        if (items := listed(cell)) is None:
            is_list = _COLLECTION.fullmatch(cell)  # Whose items are not in quotes.
            inner = re.sub(r"""(?<!\w)['"]|['"](?!\w)""", "", cell[1:-1]) if is_list else cell
            items = inner.split(separator) if separator or by_spaces else [inner]
        return [name for item in items if (name := item.strip())]

    return classes


def are_marks(parts: Sequence[str]) -> bool:
    """Whether a cell's parts are such as `0 1 0`: a yes or no for each class."""
    return len(set(parts)) < len(parts) and set(parts) <= {"0", "1", "-1", "0.0", "1.0"}


def listed(cell: str) -> list[str] | None:
    """The items of a collection as JSON, Python or NumPy writes it. None for any other cell."""
    if not _COLLECTION.fullmatch(cell):
        return None
    with contextlib.suppress(ValueError, TypeError, RecursionError):
        if cell[0] == "[":
            return list(map(str, json.loads(cell)))
        if cell.startswith('{"choices"'):  # Label Studio's.
            return list(map(str, json.loads(cell)["choices"]))
    between, items = (parts := _ITEM.split(cell[1:-1]))[::2], parts[1::2]
    with contextlib.suppress(ValueError, SyntaxError):
        if not "".join(between).strip(", \n"):
            return [ast.literal_eval(i) if i[0] in "'\"" else i.removesuffix(".") for i in items]
    return None


def suspect(cells: Collection[str]) -> str | None:
    """One of those distinct cells that seems to hold several classes, if any does.

    Names have spaces and commas too, so there the parts must recur as classes do.
    """
    classes = reader(cells)
    several = {cell: parts for cell in sorted(cells) if len(parts := classes(cell)) > 1}
    sure = [cell for cell in several if re.search(r"[|;]|^\[", cell)]
    # A hot dog is no dog, so where only spaces part them, each part must be a class by itself.
    mixed = [
        cell
        for cell, parts in several.items()
        if (any if "," in cell else all)(part in cells for part in parts)
    ]
    words = {part for cell in cells for part in classes(cell)}
    is_likely = 2 * len(mixed) >= len(several) or len(words) < len(cells)
    return next(iter(sure or (mixed or several if is_likely else ())), None)
