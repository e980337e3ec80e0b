"""The ids, such as a patient's, whose images stay in one split."""

import hashlib
import re
from collections.abc import Collection

from input_pipeline import names
from input_pipeline.labels.grid import LABEL_HEADERS, Grid
from input_pipeline.options import LayoutOptions

# Whatever several images may be of, the broadest first.
_KINDS = (
    *("patient", "participant", "donor", "mrn", "pid", "subject", "person", "animal", "individual"),
    *("case", "study", "lesion", "specimen", "slide", "series", "video", "sequence", "group"),
)
_NEVER_CLASSES = _KINDS[:5]
_OF_IDS = {
    *("id", "uid", "no", "nr", "num", "number", "code", "#", "uuid", "guid", "nbr", "hash", "key"),
}
_QUALIFIERS = {"name", "instance", "unique", "anon", "anonymized", "anonymised", "hashed", "pseudo"}
_NO_SUBJECTS = {*LABEL_HEADERS, "annotator", "annotation", "labeler", "species", "license", ""}
_MANY = 8


def is_id(heading: str) -> bool:
    """Whether a heading alone says that its column has subjects."""
    kind = _kind(heading)
    return kind in _NEVER_CLASSES or (kind in _KINDS and _is_numbered(heading))


def columns_of(grid: Grid, options: LayoutOptions, chosen: Collection[int] = ()) -> list[int]:
    """A table's columns of subjects, the broadest first. The `chosen` ones have its classes.

    Under a heading such as `lesion` or `plant_id`, the values must recur and outnumber the classes.
    """
    if options.split_by:
        return [] if options.ignores_subjects else [grid.named("split_by", options.split_by)]
    classes = len(set(zip(*map(grid.values, chosen), strict=True)))
    found = {}
    for column in grid.others(*chosen):
        kind = _kind(heading := grid.heading(column))
        may_be = kind in _KINDS or (_is_numbered(heading) and kind not in _NO_SUBJECTS)
        if is_id(heading) or (
            may_be and max(_MANY, 2 * classes) < len({*grid.values(column)}) < len(grid.rows)
        ):
            found[column] = _KINDS.index(kind) if kind in _KINDS else len(_KINDS)
    return sorted(found, key=found.__getitem__)


def of_rows(grid: Grid, columns: list[int]) -> list[int]:
    """A hash for each row, which is the same in any table, or 0 for a row with no id.

    A row without a patient takes that of any row with the same lesion.
    """
    subjects = [0] * len(grid.rows)
    for column in columns:
        kind = _kind(grid.heading(column))
        ids = [
            "" if names.is_no_label(v) else names.folded(v).removesuffix(".0")
            for v in grid.values(column)
        ]
        known = {own: subject for own, subject in zip(ids, subjects, strict=True) if subject}
        for row, own in enumerate(ids):
            if own and not subjects[row]:
                digest = hashlib.sha256(f"{kind}={own}".encode(errors="replace")).digest()
                subjects[row] = known.get(own) or int.from_bytes(digest[:8])
    return subjects


def _kind(heading: str) -> str:
    return " ".join(w for w in _words(heading) if w not in _OF_IDS | _QUALIFIERS)


def _is_numbered(heading: str) -> bool:
    return not _OF_IDS.isdisjoint(_words(heading))


def _words(heading: str) -> list[str]:
    return names.words(re.sub(rf"(?i)^({'|'.join(_KINDS)})id$", r"\1 id", heading))
