"""Class names: ImageNet's own, and which of a model's classes a dataset's classes are."""

import collections
import functools
import re
from collections.abc import Sequence
from pathlib import Path


@functools.cache
def imagenet() -> dict[str, str]:
    """ImageNet's synsets in label order, each with its words."""
    lines = Path(__file__).with_name("imagenet.tsv").read_text(encoding="utf-8").splitlines()
    return dict(line.split("\t") for line in lines if not line.startswith("#"))


def readable(name: str) -> str:
    """A class's name for people: `tench` for `n01440764`. Any other name stays as it is."""
    return imagenet().get(name, name).partition(",")[0] if name in imagenet() else name


def numbered(count: int) -> tuple[str, ...]:
    """The names of classes that came without any. A thousand are taken for ImageNet's."""
    return tuple(imagenet() if count == len(imagenet()) else map(str, range(count)))


def match(wanted: Sequence[str], known: Sequence[str]) -> list[int | None]:
    """Where each wanted class is among the known ones, by name."""
    places = {name: place for place, name in enumerate(_as_synsets(known))}
    return [places.get(name) for name in _as_synsets(wanted)]


def match_for_scoring(
    wanted: Sequence[str], known: Sequence[str], has_names: bool
) -> tuple[list[int | None], str | None]:
    """As `match`, with a sentence on how it was done wherever names did not settle it.

    `has_names` is whether the known names came with the weights, or are from `numbered`.
    """
    places, has_names = match(wanted, known), has_names and not are_only_numbers(known)
    numbers = [int(name) for name in wanted if re.fullmatch("[0-9]{1,9}", name)]
    counts_up = sorted(numbers) in (list(range(n, n + len(wanted))) for n in (0, 1))
    if None not in places:
        if has_names:
            return places, None
        how = "ImageNet's, in the order of their synsets" if known[0] in imagenet() else "numbers"
        why = f"The weights have no class names, so theirs are taken for {how}"
    elif has_names and places.count(None) < len(places):
        return places, None  # Names that are numbers are names still.
    elif len(numbers) == len(wanted) and counts_up == (len(wanted) == len(known)):
        first = min(numbers) if counts_up else 0  # A few small numbers are no subset of another's.
        places = [n - first if n - first < len(known) else None for n in numbers]
        why = "The data's classes are numbers, so they are taken for the weights' outputs"
    elif len(wanted) == len(known) and are_only_numbers(known):
        places = list(range(len(known)))
        why = "The weights have no class names, so the data's are taken in order"
    else:
        return places, None
    pairs = [(name, place) for name, place in zip(wanted, places, strict=True) if place is not None]
    shown = (f"{name} is output {place} ({readable(known[place])})" for name, place in pairs[:3])
    return places, f"{why}: {', '.join(shown)}, and so on."


def are_only_numbers(names: Sequence[str]) -> bool:
    """Whether the names just count from 0 or 1, as when a dataset or a file has none."""
    return any(list(names) == list(map(str, range(n, n + len(names)))) for n in (0, 1))


def _as_synsets(names: Sequence[str]) -> list[str]:
    """Hugging Face calls ImageNet's classes by their words, and makes the two cranes differ."""
    synsets, words = list(imagenet()), list(imagenet().values())
    if len(names) == len(words) and sum(map(str.__eq__, names, words)) > 0.9 * len(words):
        return synsets
    counts = collections.Counter(words)
    by_words = {word: synset for synset, word in imagenet().items() if counts[word] == 1}
    return [by_words.get(name, name) for name in names]
