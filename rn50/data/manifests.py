"""Which images a run trains and validates on: those that it began with, or else a new split."""

import base64
import contextlib
import dataclasses
import functools
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

from input_pipeline import names
from input_pipeline.indexing import digests, migration, splitting
from input_pipeline.indexing.digests import Seen
from input_pipeline.indexing.sources import Source
from input_pipeline.indexing.splitting import Numbers, Splitting
from input_pipeline.manifest import Manifest, Split
from input_pipeline.options import LayoutOptions, flag
from rn50 import paths
from rn50.config import Config, DataConfig
from rn50.data import locating
from rn50.errors import InputError
from rn50.reporting import console
from rn50.run_folder.manifest import RunManifest
from rn50.run_folder.saved import SavedRun
from rn50.supervision import job
from rn50.weights.trained import Weights

_PATH_KEYS = ("labels", "validation_path", "validation_labels")
_READING_KEYS = set(LayoutOptions._fields) - {*_PATH_KEYS, "accept", "split_by"}


class Found(NamedTuple):
    """A run's manifest, and all that its data lists now."""

    kept: RunManifest
    listed: Manifest
    notes: tuple[str, ...] = ()  # For this start alone.
    pasts: Numbers | None = None  # What a new split went by. See `splitting.pasts_of`.


def for_a_job(
    config: Config, source: Source, saved: SavedRun | None, init_from: Weights | None
) -> Found:
    """The manifest that a start trains on, in every process. Only the leader has `init_from`.

    The leader scans first, and the others use its cache.
    """
    if job.is_leader():
        found = _for_training(config, source, saved, init_from)
        pasts = b"" if found.pasts is None else found.pasts.astype(np.uint8).tobytes()
        job.from_leader("indexed", base64.b64encode(zlib.compress(pasts)).decode())
        return found
    pasts = zlib.decompress(base64.b64decode(job.from_leader("indexed", None)))
    return _for_training(config, source, saved, None, np.frombuffer(pasts, np.uint8).astype(int))


def with_digests(listed: Manifest) -> Manifest:
    """The manifest with what it takes to find copies."""
    with console.showing_progress("indexing") as progress:
        return digests.added(listed, paths.cache_dir("indexes"), progress)


def divided(listed: Manifest, data: DataConfig, pasts: Numbers | None = None) -> Manifest:
    """The splits that those settings make of a manifest with digests."""
    return _rule(data).of(listed, pasts)


def every_split(source: Source, data: DataConfig, as_listed: bool = False) -> dict[str, Manifest]:
    """The data's splits by name, each as the `validation` split of a manifest.

    They are those of a new run. `as_listed` keeps the copies that a run would leave out.
    """
    manifest = locating.scan(source)
    is_divisible = len(manifest.train) and not source.is_only_validation
    if is_divisible and not (as_listed and len(manifest.validation)):
        manifest = divided(with_digests(manifest), data)
    second = data.validation_split
    titles = (second, names.TRAIN) if source.is_only_validation else (names.TRAIN, second)
    found = {
        title: dataclasses.replace(manifest, validation=split)
        for title, split in zip(titles, manifest.splits, strict=True)
        if len(split)
    }
    if is_divisible and (test := locating.with_test_split(data, manifest.validation)):
        found[names.TEST] = test[1]
    return found


def seen_by(
    weights: Weights,
    source: Source | None = None,
    listed: Manifest | None = None,
    may_leak: bool = False,
) -> Seen | None:
    """The images that weights know, or None for weights that do not say.

    A run without a manifest is looked for in its own data and in `source`, which lists `listed`.
    """
    if weights._seen or not (run := weights._run) or not run.data:
        return weights._seen
    own = None
    with contextlib.suppress(InputError):
        own = locating.locate(run.config.data)
    for each in {s.root: s for s in (source, own) if s}.values():
        if manifest := _recovered(run, each):
            return RunManifest(manifest, None, ()).seen
    if manifest := _from_the_cache(run, listed):
        return RunManifest(manifest, None, ()).seen
    if listed and source and not names.is_split(source.root.name):
        could_hold_all = len(listed.train) >= run.data["train"] + run.data["validation"]
        if (own and own.root == source.root) or (
            could_hold_all and set(run.data["classes"]) <= set(listed.classes) and not own
        ):
            _require_own_validation(weights.origin, listed, may_leak)
    return None


def only_one_class(listed: Manifest, source: Source) -> InputError:
    """The error for data whose images are all of one class."""
    return InputError(
        f"{source.train.paths[0]} has only the class {listed.classes[0]}. Give a folder that holds "
        f"a folder for each class, or a table: {flag('labels', 'FILE')}."
    )


def _for_training(
    config: Config,
    source: Source,
    saved: SavedRun | None,
    init_from: Weights | None,
    pasts: Numbers | None = None,
) -> Found:
    """A run keeps its own, unless images or labels of it are gone or it is allowed other data."""
    if source.is_only_validation:
        raise InputError(
            f"{config.data.path} holds only a validation split, {source.train.paths[0].name}. "
            "Give the training images as data.path, and these as data.validation_path."
        )
    seen = None
    if saved and saved.steps:
        found, seen = _resumed(config, source, saved)
        if found:
            return found
    listed = with_digests(_trainable(locating.scan(source), source))
    if init_from:
        seen = seen_by(init_from, source, listed)
    if pasts is None and seen:
        with console.showing_progress("indexing"):
            pasts = splitting.pasts_of(listed, seen)
    elif pasts is not None and len(pasts) != sum(map(len, listed.splits)):
        pasts = None  # The leader has none, or has other data, which the job then reports.
    manifest = divided(listed, config.data, pasts)
    if not all(map(len, manifest.splits)):
        remedy = " Give other images." * bool(len(listed.validation))
        raise InputError(" ".join(manifest.notes[len(listed.notes) :]) + remedy)
    kept = RunManifest(manifest, listed.fingerprint(), _roots(source, listed), seen or Seen())
    return Found(kept, listed, pasts=pasts)


def _resumed(config: Config, source: Source, run: SavedRun) -> tuple[Found | None, Seen | None]:
    """The run's own manifest if it is to go on with that, and the images that it has seen."""
    kept, fingerprint = RunManifest.read(run.store), run.data.get("fingerprint")
    try:
        listed = locating.scan(source, unchecked=True)
    except InputError:
        if kept and kept.listing:
            raise
        listed = None  # An earlier release read what this one refuses.
    listing = listed.fingerprint() if listed else None
    then = run.config.data

    def has_changed(*keys: str) -> bool:
        return any(getattr(then, key) != getattr(config.data, key) for key in keys)

    # What an earlier release has cached is of its own keys, wherever the tables now lie.
    is_read_alike = not has_changed(*_READING_KEYS) and all(
        Path(getattr(then, key) or "").name == Path(getattr(config.data, key) or "").name
        for key in _PATH_KEYS
    )
    if kept and fingerprint in (None, kept.manifest.fingerprint()):
        kept = kept.moved_to(_roots(source, listed)) if listed and kept.listing else kept
    elif fingerprint and (manifest := _recovered(run, source, is_read_alike)):
        earlier = kept.earlier if kept else Seen()
        kept = RunManifest(manifest, listing, _roots(source, listed or manifest), earlier)
    elif fingerprint and listed and (manifest := _from_the_cache(run, listed)):
        kept = RunManifest(manifest, fingerprint, _roots(source, listed))  # The data has changed.
    else:
        if listed and not kept and config.allows_change_of("data.path"):
            _require_own_validation(run.store.path, listed, config.data.keep_copies)
        return None, kept and kept.seen
    if not run.predates_manifests and has_changed(*Splitting._fields, "split_by"):
        return None, kept.seen
    notes: tuple[str, ...] = ()
    if listing != kept.listing:
        if (
            not listed
            or config.allows_change_of("data.path")
            or not _holds_all(listed, kept.manifest)
        ):
            return None, kept.seen
        can_go_on = listed.classes == kept.manifest.classes and not config.probe
        notes = (
            "The data has gained images since this run began, and the run keeps its own. To train "
            f"on them too, {'add --config.allow_changes=data.path, or ' * can_go_on}use another "
            "--workdir.",
        )
    with console.showing_progress("indexing"):
        return Found(kept.renewed(), listed or kept.manifest, notes), None


def _from_the_cache(run: SavedRun, listed: Manifest | None) -> Manifest | None:
    """An earlier release's manifest of data that has changed since, and may now lie as `listed`."""
    if not (found := _recovered(run, None)):
        return None
    if listed and not found.is_imagenet and not found.train.digests.any():
        roots = [split.root for split in (*found.splits, found.train)]
        moved = RunManifest(found, None, roots).moved_to(
            [s.root for s in (*listed.splits, listed.train)]
        )
        found = moved.renewed().manifest
    return found if found.is_imagenet or found.train.digests.any() else None


def _recovered(run: SavedRun, source: Source | None, with_cache: bool = True) -> Manifest | None:
    """The manifest of a run that has none, if the source gives its fingerprint.

    With no source, it is any that the cache still has, though the data may have changed since.
    """
    data, fingerprint = run.config.data, run.data["fingerprint"]
    if not run.predates_manifests:  # It has lost its file.
        with contextlib.suppress(InputError):
            if source:
                manifest = divided(with_digests(locating.scan(source, True)), data)
                return manifest if manifest.fingerprint() == fingerprint else None
        return None
    with console.showing_progress("indexing") as progress:
        found = migration.manifest_with(
            fingerprint,
            source,
            _rule(data),
            run.lists_as_first_release,
            paths.cache_dir("indexes") if with_cache else None,
            progress,
        )
    return found and with_digests(found)


def _require_own_validation(run: object, listed: Manifest, may_leak: bool) -> None:
    if not len(listed.validation) and not may_leak:
        raise InputError(
            f"{run} kept no list of its images, and its data has changed since, so it may have "
            "trained on any of these. Give images that are new to it, in a folder of their own or "
            "as data.validation_path."
        )


def _trainable(listed: Manifest, source: Source) -> Manifest:
    if not len(listed.train):
        raise InputError(
            f"The labels of {source.typed[0]} put every image in the validation split. "
            f"Give the training images too, or add {flag('split_column', 'none')}."
        )
    if len(listed.classes) < 2:
        raise only_one_class(listed, source)
    return listed


def _holds_all(listed: Manifest, own: Manifest) -> bool:
    """Whether the data still has each of a run's images, with its classes, in its split."""

    def rows(manifest: Manifest, split: Split) -> set[tuple[str, frozenset[str]]]:
        names = functools.cache(
            lambda label: frozenset(manifest.classes[n] for n in manifest.classes_of(label))
        )
        return {(split.name(n), names(label)) for n, label in enumerate(split.labels.tolist())}

    train, validation = (rows(listed, split) for split in listed.splits)
    return rows(own, own.train) <= train and rows(own, own.validation) <= train | validation


def _roots(source: Source, listed: Manifest) -> list[Path]:
    return [*(split.root for split in listed.splits), source.root]


def _rule(data: DataConfig) -> Splitting:
    return Splitting(*(getattr(data, key) for key in Splitting._fields))
