"""What the cells of a table's split column mean."""

import collections
import re
from collections.abc import Collection, Sequence

from input_pipeline import names
from input_pipeline.errors import DataError
from input_pipeline.labels.text import truth
from input_pipeline.names import TEST, TRAIN, UNUSED, VALIDATION
from input_pipeline.options import NO_COLUMN, LayoutOptions, flag

HEADING = re.compile(
    r"split|partition|subset|is[ _-]?(train(ing)?|val|validation|test(ing)?)([ _-]?(set|image))?"
    r"|is[ _-]?valid",
    re.IGNORECASE,
)

_MOST_SPLITS = 6
_WORDS = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("val", "valid", "validation", "dev", "eval"), VALIDATION),
    **dict.fromkeys(("test", "testing"), TEST),
    "unused": UNUSED,
}


def are_splits(values: Sequence[str]) -> bool:
    """Whether a column's cells are mostly words for splits, and not all for the same."""
    found = [_WORDS.get(value.lower()) for value in values]
    return 2 * found.count(None) < len(found) and len(set(found) - {None}) > 1


def may_be_splits(values: Sequence[str], heading: str) -> bool:
    """Whether a column hints at splits, as `PublicTest` does, or 1 and 0 under `train`."""
    counts = collections.Counter(filter(None, values))
    if not 1 < len(counts) <= _MOST_SPLITS:
        return False
    yeses = sum(count for value, count in counts.items() if truth(value))
    is_of_quality = "valid" in names.words(heading) and 2 * yeses > len(values)  # is_valid_photo
    is_named = (names.is_split(heading) or "holdout" in heading.lower()) and not is_of_quality
    is_marked = is_named and all(truth(value) is not None for value in counts)
    kinds = {names.role_of(value) or TEST for value in counts if names.is_split(value)}
    is_mostly_training = names.role_of(counts.most_common(1)[0][0], exactly=True) == TRAIN
    return bool(
        "split" in heading.lower()
        or heading.lower() == "set"
        or is_marked
        or len(kinds) > 1
        or is_mostly_training
    )


def roles(values: Collection[str], heading: str, options: LayoutOptions) -> dict[str, str | None]:
    """The split that each of a column's values means, or None if nothing says."""
    given = _given(options.split_values) if options.split_values else {}
    if not given.keys() <= (present := set(map(_plain, values))):
        raise DataError(
            f"data.split_values names {min(given.keys() - present)}, which the split column "
            f"does not hold. Correct that. It holds {', '.join(sorted(present)[:10])}."
        )
    left_out = VALIDATION if options.validates_on_test else TEST
    in_this_run: dict[str | None, str] = {options.validation_split: VALIDATION, left_out: UNUSED}

    def role(value: str) -> str | None:
        own = usual(value, heading) or (TRAIN if value and given else None)
        is_replaced = own == VALIDATION and VALIDATION in given.values()
        split = given.get(_plain(value)) or (UNUSED if is_replaced else own)
        return in_this_run.get(split, split)

    return {value: role(value) for value in values}


def unknown(subject: str, value: str) -> DataError:
    """The error for a value that `roles` has no split for. `subject` says where it is."""
    example = flag("split_values", f"{value}=validation")
    return DataError(
        f"{subject}: its split is {value or 'empty'}. Write train, validation or test there"
        + f", or say what the values mean, as in {example}" * bool(value)
        + f". To ignore that column, add {flag('split_column', NO_COLUMN)}."
    )


def usual(value: str, heading: str) -> str | None:
    """The split that a value usually means. Under a heading such as `is_valid`, it is yes or no."""
    if (is_so := truth(value)) is not None and (own := names.role_of(heading)):
        return own if is_so else {TRAIN: VALIDATION, VALIDATION: TRAIN}[own]
    if is_so is not None and names.is_test(heading):
        return TEST if is_so else TRAIN
    return _WORDS.get(value.lower())


def _given(typed: str) -> dict[str, str]:
    pairs = [pair.rpartition("=") for pair in typed.split(",")]
    if not all(value and _plain(word) in _WORDS for value, _, word in pairs):
        raise DataError(
            f"data.split_values is {typed}. Write each value with its split, which is train, "
            "validation or test, as in 1=validation,2=test."
        )
    return {_plain(value): _WORDS[_plain(word)] for value, _, word in pairs}


def _plain(value: str) -> str:
    return names.folded(value.strip()).removesuffix(".0")
