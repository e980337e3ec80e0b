"""Text files as people save them: from bytes to lines, and from lines to rows of cells."""

import codecs
import csv
import functools
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from input_pipeline.errors import DataError

Line = tuple[int, str]  # With its number, from 1.
Row = tuple[int, list[str]]
Splitter = Callable[[Sequence[Line]], list[Row]]

BINARY = (b"PAR1", b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # How Parquet, .xlsx and .xls begin.

_FORMULA_GUARD = re.compile(r"^'(?=\s*[-=+@])")  # What keeps a spreadsheet from running a cell.
_YES = re.compile(r"1([.,]0+(e\+0+)?)?|true|yes", re.IGNORECASE)  # NumPy saves 1.000e+00.
_NO = re.compile(r"0([.,]0+(e\+0+)?)?|false|no|-1", re.IGNORECASE)
_UNICODE = ("utf-8", "utf-16le", "utf-16be")
# No Western word has these, and Shift-JIS, GBK or UTF-8 that is read as Windows-1252 soon does.
_GARBLED = re.compile(
    r"""
    [^\0-\x7f\xa0]{4} | (?![ß-ÿ]{3})[^\0-\x7f\xa0]{3}     # Süßöl is as far as a word goes.
    | (?<![A-Za-zß-ÿ]) (?![ß-ÿ]{2}\b) [^\0-\x7f\xa0]{2,3} (?![A-Za-zß-ÿ])
    | [ÂÃ¼-¾¤-§¬¶-¹][^\0-\x7f] | [ÄÅÐÑ][^\0-\x7f\xc0-\xff] | [A-Z][À-Þ][à-ÿ]
    | [A-Za-z][•§] | Œ[@\[-`{-~]
    | (?<!\w) [\u201a\u0192\u2020\u2021\u02c6\u2030\u2039\u203a\u02dc\u2122\u201d\u2019] [@-~]
    """,
    re.VERBOSE,
)


def lines_of(content: bytes) -> list[Line]:
    """Each line of a text file that says something, with its number."""
    lines = enumerate(re.split(r"\r\n|\r|\n", re.sub("[\0\x1a]", "", _decoded(content)[0])), 1)
    return [(number, line) for number, line in lines if line.strip(",;\t |")]


def require_readable(content: bytes, path: Path) -> None:
    """Raises `DataError` if `lines_of` would garble that file's names."""
    text, encoding = ("", "") if content.startswith(BINARY) else _decoded(content)
    if text and encoding not in _UNICODE and (encoding != "windows-1252" or _GARBLED.search(text)):
        raise DataError(
            f"{path} is in none of UTF-8, UTF-16 and Windows-1252, or has a stray byte, so its "
            "names would be garbled. Save it as UTF-8, which Excel calls CSV UTF-8."
        )


def splitters(spanning: bool, has_spaced_columns: bool) -> list[Splitter]:
    """The ways to cut lines into cells, the likeliest first.

    If `spanning`, a cell in quotes may go on over several lines.
    """
    return [
        *(separated_by(separator, spanning) for separator in ",\t;|" + " " * has_spaced_columns),
        each_line(lambda line: line.split(None, 1)),  # The class may have spaces in it,
        each_line(lambda line: line.rsplit(None, 1)),  # or the name,
        separated_by(" ", spanning),  # or both, in quotes.
        separated_by(":", spanning),
    ]


def separated_by(separator: str, spanning: bool = False) -> Splitter:
    """The `Splitter` of CSV with that separator. A row that is no CSV has no cells."""

    def split(lines: Sequence[Line]) -> list[Row]:
        texts = (line.strip(" ") + "\n" * spanning for _, line in lines)
        reader, rows = csv.reader(texts, delimiter=separator, skipinitialspace=True), []
        while (done := reader.line_num) < len(lines):
            try:
                rows.append((lines[done][0], _bare(next(reader))))
            except csv.Error:
                rows.append((lines[done][0], []))
        return rows

    return split if spanning else lambda lines: [row for line in lines for row in split([line])]


def each_line(cut: Callable[[str], list[str]]) -> Splitter:
    """The `Splitter` that cuts each line with that function."""
    return lambda lines: [(number, _bare(cut(line))) for number, line in lines]


def cell(cells: Sequence[str], column: int) -> str:
    """A row's cell, which is empty where the row is short."""
    return cells[column] if column < len(cells) else ""


@functools.lru_cache(256)
def truth(value: str) -> bool | None:
    """Whether a cell says yes or no, as `1` and `FALSE` do. None if it says neither."""
    return True if _YES.fullmatch(value) else False if _NO.fullmatch(value) else None


def unguarded(cell: str) -> str:
    """A cell without the `'` that rn50 and spreadsheets put before what looks like a formula."""
    return _FORMULA_GUARD.sub("", cell)


def as_written(name: str) -> str:
    """What a name comes back as from a table that rn50 wrote, which escapes control characters."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in name).strip()


def _decoded(content: bytes) -> tuple[str, str]:
    """The text and its encoding. Any bytes are Latin-1, so the library never goes on to guess."""
    from bs4.dammit import UnicodeDammit  # noqa: PLC0415 - Slow to import, and most datasets have no label file.

    if content in (b"", codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        return "", ""
    decoded = UnicodeDammit(content, user_encodings=("utf-8", "windows-1252", "latin-1"))
    return decoded.unicode_markup or "", decoded.original_encoding or ""


def _bare(cells: Iterable[str]) -> list[str]:
    stripped = (cell.strip() for cell in cells)
    return [
        cell[1:-1] if cell[:1] in "\"'" and cell[-1:] == cell[:1] else cell for cell in stripped
    ]
