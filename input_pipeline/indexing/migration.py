"""The manifest of a run that an earlier release began, and of which it kept only a fingerprint.

Each reading that the release may have had is tried, and the fingerprint proves the right one.
"""

import contextlib
import dataclasses
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from input_pipeline import names, sampling
from input_pipeline.errors import DataError
from input_pipeline.formats import folders
from input_pipeline.indexing import manifest_file, splitting
from input_pipeline.indexing.sources import Source
from input_pipeline.indexing.splitting import Splitting
from input_pipeline.labels import grid, text
from input_pipeline.listing import Document, Format, Listing, Scan
from input_pipeline.manifest import Manifest, Split, Stamp
from input_pipeline.options import NO_COLUMN
from input_pipeline.parallel import Progress
from rn50.buckets.paths import as_path


def manifest_with(
    fingerprint: str,
    source: Source | None,
    rule: Splitting,
    is_first_releases: bool,
    cache_dir: Path | None,
    progress: Progress,
) -> Manifest | None:
    """The manifest that has that fingerprint, if any reading of the source or of the cache does."""
    readings = _readings(source, is_first_releases, progress) if source else ()
    readings = (own for reading in readings for own in (reading, *_with_ids_as_positions(reading)))
    for listed in itertools.chain(readings, _cached(cache_dir, source) if cache_dir else ()):
        manifest = listed if len(listed.validation) else _held_out_by_position(listed, rule)
        if manifest.fingerprint() == fingerprint:
            return manifest
    return None


def _readings(source: Source, is_first_releases: bool, progress: Progress) -> Iterator[Manifest]:
    options = source.options._replace(accept="no_label,spellings,masks", split_by=NO_COLUMN)
    tables = [options.labels] if options.labels else []

    def read(source: Source, **changes: Any) -> Iterator[Manifest]:
        with contextlib.suppress(DataError):
            changed = dataclasses.replace(source, options=options._replace(**changes))
            yield (manifest := changed.index(None, progress, unchecked=True))
            tables.extend(manifest.tables)

    yield from read(source)
    yield from read(source, class_level=1)  # They found no workbook, and little JSON.
    if is_first_releases:  # It knew no split column either.
        train, *held = (p._replace(format=_AsFirstListed(p.format)) for p in source.places)
        first = dataclasses.replace(source, train=train, validation=next(iter(held), None))
        yield from read(first, split_column=NO_COLUMN)
    yield from read(source, accept=f"{options.accept},{grid.OPEN_QUOTE}") if options.labels else ()
    for word in ("val", "valid", "validation", "dev", "eval") if options.split_values else ():
        yield from read(source, split_values=f"{options.split_values},{word}=validation")
    for path in filter(Path.is_file, set(tables)):
        start = "\n".join(line for _, line in text.lines_of(Document(path).head(2**12))[:3])
        for heading in set(re.findall(r"(?i)\bis[ _-]?(?:train|val|test)[\w ]*", start)):
            yield from read(source, split_column=heading)
        for heading in set(re.findall(r"(?i)\b\w*id\b", start)):
            yield from read(source, image_column=heading)


def _with_ids_as_positions(manifest: Manifest) -> Iterator[Manifest]:
    """Labels such as 10 and 20 could give a class for every number from 0 to 20."""
    if not manifest.label_sets and all(re.fullmatch("[0-9]{1,5}", n) for n in manifest.classes):
        ids = np.array(manifest.classes, np.int32)
        train, held = (dataclasses.replace(s, labels=ids[s.labels]) for s in manifest.splits)
        classes = tuple(map(str, range(ids.max() + 1)))
        yield dataclasses.replace(manifest, classes=classes, train=train, validation=held)


def _cached(cache_dir: Path, source: Source | None) -> Iterator[Manifest]:
    """What earlier releases have scanned here, however they read it.

    For a source, that must be of its folder, and nothing that it relied on may have changed.
    """
    for path in sorted(cache_dir.glob("*.npz")):
        with contextlib.suppress(OSError):
            if (found := manifest_file.parsed(path.read_bytes())) and "code" not in found[1]:
                stamps = [Stamp(*stamp) for stamp in found[1]["stamps"]]
                is_own = source and any(Path(s.path).is_relative_to(source.root) for s in stamps)
                if not source or (is_own and all(Stamp.of(s.path) == s for s in stamps)):
                    yield found[0]


def _held_out_by_position(manifest: Manifest, rule: Splitting) -> Manifest:
    strata = splitting.strata_of(manifest)
    if not len(strata):
        return manifest
    order = np.lexsort((sampling.holdout_ranks(rule.holdout_seed, np.arange(len(strata))), strata))
    counts = np.bincount(strata)
    quota = np.minimum(np.rint(rule.holdout_fraction * counts), counts - 1)
    quota[counts.argmax()] = max(1, quota[counts.argmax()])
    held = np.arange(len(order)) - (counts.cumsum() - counts)[strata[order]] < quota[strata[order]]
    train, validation = (manifest.train.take(np.sort(order[part])) for part in (~held, held))
    return dataclasses.replace(manifest, train=train, validation=validation)


@dataclasses.dataclass(frozen=True)
class _AsFirstListed:
    """A format as the first release listed it: without AVIF, and through links that lead up."""

    format: Format

    def scan(self, paths: Sequence[Path], scan: Scan) -> Listing:
        listing = self.format.scan(paths, scan)
        if self.format is folders:
            images = list(_walk(paths[0], "", ()))
            listing = listing._replace(split=Split.of_files(paths[0], images, 0), images=images)
        elif listing.images:
            listing = listing.only([n for n, name in enumerate(listing.images) if _was_image(name)])
        return listing


def _walk(folder: Path, prefix: str, visited: tuple[Path, ...]) -> Iterator[str]:
    entries = names.entries(folder)
    yield from (prefix + e.name for e in entries if _was_image(e.name) and not e.is_dir())
    for below in (as_path(entry.path) for entry in entries if entry.is_dir()):
        if below.resolve() not in visited:
            yield from _walk(below, f"{prefix}{below.name}/", (*visited, below.resolve()))


def _was_image(name: str) -> bool:
    return names.is_image(name) and not name.lower().endswith(".avif")
