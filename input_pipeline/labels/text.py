"""Label files as people save them: a row for each image, with its name and its class."""

import codecs
import collections
import csv
import itertools
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from input_pipeline import names
from input_pipeline.errors import DataError
from input_pipeline.listing import Tag

_LABEL_HEADERS = ("synset", "wnid", "predictionstring", "label", "class", "category", "target")
_SAMPLE_ROWS = 200

_Line = tuple[int, str]
_Splitter = Callable[[str], list[str]]


def lines_of(content: bytes) -> list[_Line]:
    """Each line that says something, with its number."""
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = content.decode("utf-16", "replace")
    else:
        try:
            text = content.decode("utf-8-sig")
        except UnicodeDecodeError:
            text = content.decode("cp1252", "replace")  # As Excel saves it in the West.
    lines = enumerate((line.strip() for line in re.split(r"\r\n|\r|\n", text.rstrip("\x1a"))), 1)
    return [(number, line) for number, line in lines if line.strip(",;\t |")]


def tags_for(images: Sequence[str], content: bytes, path: Path) -> list[Tag] | None:
    """A tag for each image, or None if the file does not speak of these images."""
    lines, lookup = lines_of(content), _Lookup(images)
    sample = lines[:_SAMPLE_ROWS] + lines[_SAMPLE_ROWS :: max(1, len(lines) // _SAMPLE_ROWS)]
    split, name_column = _find_layout(sample, lookup) or _find_layout(lines, lookup) or (None, 0)
    if split is None:
        return _bare_synsets(images, lines, path)
    rows = [(number, _cells(split, line)) for number, line in lines]
    rows = [(n, cells) for n, cells in rows if name_column < len(cells)]
    used = [(n, cells) for n, cells in rows if lookup.find(cells[name_column])]
    headers = [cells for n, cells in rows if n < used[0][0] and len(cells) == len(used[0][1])]
    label_column = _label_column(path, used, headers[:1], name_column)

    tags: dict[int, tuple[int, Tag]] = {}
    for number, cells in used:
        name, found = cells[name_column], lookup.find(cells[name_column])
        if len(found) > 1:
            raise DataError(
                f"{path}, line {number}: {name} could be {images[found[0]]} or {images[found[1]]}. "
                "Give its whole name."
            )
        tag = _tag(cells[label_column] if label_column < len(cells) else "")
        if tag == Tag():
            raise DataError(f"{path}, line {number}: {name} has no label. Give it one.")
        first, other = tags.setdefault(found[0], (number, tag))
        if other != tag:
            raise DataError(
                f"{path}, line {number}: {name} has another label on line {first}. Keep one."
            )
    if missing := [image for example, image in enumerate(images) if example not in tags]:
        raise DataError(
            f"{path} has no label for {len(missing):,} of the images, such as {missing[0]}. "
            "Add them to it, or move them away."
        )
    return [tags[example][1] for example in range(len(images))]


class _Lookup:
    """Finds images by a name with or without its folders and its extension, in any letter case."""

    def __init__(self, images: Sequence[str]) -> None:
        self._images = images
        self._by_stem = collections.defaultdict(list)
        for example, image in enumerate(images):
            self._by_stem[self._stem(image)].append(example)

    def find(self, name: str) -> list[int]:
        found = self._by_stem.get(self._stem(name), [])
        if len(found) > 1:
            whole = "/" + name.replace("\\", "/")
            return [e for e in found if whole.endswith(f"/{self._images[e]}")] or found
        return found

    @staticmethod
    def _stem(name: str) -> str:
        file = unicodedata.normalize("NFC", name.replace("\\", "/").rpartition("/")[2]).lower()
        return file.rpartition(".")[0] if names.is_image(file) else file


def _splitters() -> Iterator[_Splitter]:
    def by(separator: str) -> _Splitter:
        return lambda line: next(csv.reader([line], delimiter=separator, skipinitialspace=True))

    yield from map(by, ",\t;|")
    yield lambda line: line.split(None, 1)  # The class may have spaces in it,
    yield lambda line: line.rsplit(None, 1)  # or the name,
    yield by(" ")  # or both, in quotes.
    yield by(":")


def _cells(split: _Splitter, line: str) -> list[str]:
    try:
        cells = [cell.strip() for cell in split(line)]
    except csv.Error:
        return []
    return [cell[1:-1] if cell[:1] in "\"'" and cell[-1:] == cell[:1] else cell for cell in cells]


def _find_layout(lines: Iterable[_Line], lookup: _Lookup) -> tuple[_Splitter, int] | None:
    """The way of splitting, and the column, that names the most images."""
    best, most = None, 0
    for split in _splitters():
        found = collections.defaultdict(set)
        for _, line in lines:
            cells = _cells(split, line)
            for column, cell in enumerate(cells if len(cells) > 1 else ()):
                found[column].update(lookup.find(cell)[:1])
        for column, examples in found.items():
            if len(examples) > most:
                best, most = (split, column), len(examples)
    return best


def _label_column(
    path: Path, rows: list[tuple[int, list[str]]], headers: list[list[str]], name_column: int
) -> int:
    width = max(len(cells) for _, cells in rows)
    columns = {
        column: values
        for column in range(width)
        if column != name_column and any(values := [c[column] for _, c in rows if column < len(c)])
    }
    if len(columns) < 2:
        return next(iter(columns), width)
    for header, word in itertools.product(headers, _LABEL_HEADERS):
        for column in columns:
            if word in "".join(header[column : column + 1]).lower():
                return column
    for column, values in columns.items():
        if all(map(names.SYNSET.match, values)):
            return column
    number, cells = next(row for row in rows if len(row[1]) == width)
    raise DataError(
        f"{path}, line {number}: it has {len(cells)} columns, and nothing says which is the class. "
        "Keep two, or add a header that calls one of them label."
    )


def _tag(cell: str) -> Tag:
    synset = re.match(r"n\d{8}(?=\s|$)", cell)  # Kaggle goes on with boxes.
    return Tag.of(synset[0] if synset else re.sub(r"^(\d+)[.,]0+$", r"\1", cell))


def _bare_synsets(images: Sequence[str], lines: list[_Line], path: Path) -> list[Tag] | None:
    """TensorFlow's `imagenet_2012_validation_synset_labels.txt`: a line for each, in name order."""
    bare = len(lines) == len(images) and all(names.SYNSET.fullmatch(line) for _, line in lines)
    if not bare or names.role_of(path.name) != names.VALIDATION:
        return None
    by_name = dict(zip(sorted(images), lines, strict=True))
    return [Tag(by_name[image][1]) for image in images]
