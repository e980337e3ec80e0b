"""Looks at a whole split: how its classes are filled, and which images are bad."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from input_pipeline import pictures, reading
from input_pipeline.errors import BadImageError
from input_pipeline.index import Split
from input_pipeline.parallel import Progress, in_parallel


def class_counts(split: Split, classes: Sequence[str]) -> list[int]:
    return list(np.bincount(split.labels, minlength=len(classes)).tolist())


def bad_images(split: Split, cores: int, progress: Progress) -> Iterator[tuple[str, str]]:
    """Decodes every image whole, with the decoder that training uses. Yields names and reasons."""
    from input_pipeline import decoding

    def check(examples: NDArray[np.int64]) -> list[tuple[str, str]]:
        bad = []
        for example, content in zip(examples, reading.read(split, examples), strict=True):
            try:
                decoding.try_out(pictures.look(content, upright=True), upright=True)
            except BadImageError as error:
                bad.append((split.name(example), str(error)))
        return bad

    chunks = reading.chunks(np.arange(len(split)))
    for bad in in_parallel(check, chunks, "Decoding every image", progress, cores):
        yield from bad
