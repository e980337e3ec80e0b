"""From the places of a dataset's splits to its manifest: lists the images, and then labels them."""

import contextlib
import dataclasses
import os
import re
from collections.abc import Callable
from pathlib import Path

import numpy as np

from input_pipeline import names
from input_pipeline.errors import DataError, NoTestSplitError
from input_pipeline.indexing import tables, unused_tables
from input_pipeline.indexing.classes import ClassMap, LabelSets, mended, without_masks
from input_pipeline.indexing.discovery import Place
from input_pipeline.labels import by_path, search
from input_pipeline.listing import Listing, Scan
from input_pipeline.manifest import Manifest
from input_pipeline.names import TRAIN, VALIDATION, role_of
from input_pipeline.options import NO_COLUMN, LayoutOptions, flag
from rn50.buckets.paths import as_path
from rn50.store import with_retries

SHARED_SUBJECTS = "shared_subjects"  # A kind of ambiguity.

_KAGGLE_LEVELS = ("CLS-LOC", "Data", "ILSVRC")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Whereabouts:
    """Where the parts of a dataset lie."""

    train: Place
    validation: Place | None = None
    label_file: Path | None  # For the validation split, or for a lone one.
    root: Path  # The folder that was given, or that of the file which was.
    is_only_validation: bool = False  # Then `train` is that split.

    @property
    def places(self) -> list[Place]:
        """The place of each split that it has."""
        return [self.train, self.validation] if self.validation else [self.train]

    def tables_beside(self, is_output: Callable[[Path], bool]) -> list[str]:
        """The files around the training split that a scan might take for tables."""
        beside = (entry for folder in _near(self.train)[1:] for entry in names.peek(folder))
        found = (e.path for e in beside if e.name.lower().endswith(search.SUFFIXES))
        return sorted(path for path in found if not is_output(as_path(path)))

    def scanned(self, scan: Scan) -> Manifest:
        """Every labelled image, with the notes and the ambiguities that `scan` gathers."""
        places = {VALIDATION: self.validation, TRAIN: self.train}
        listings = {
            role: listing
            for role, place in places.items()
            if place and len((listing := _list(place, self._for(role, scan))).split)
        }
        if scan.options.labels:
            train, held = self._by_tables(listings, scan)
        else:
            train, held = self._as_found(listings, scan)
            are_files = all(listing.images for listing in listings.values())
            if scan.options.names_a_column and are_files and not scan.tables:
                raise search.no_labels(listings[TRAIN], scan)
        if scan.options.validates_on_test and not held and not self.is_only_validation:
            raise NoTestSplitError(
                f"data.validation_split is test, and {self.root} has no test split. Give the "
                f"folder that holds train and test, or add {flag('validation_split', VALIDATION)}."
            )
        manifest = self._labelled(train, held, scan)
        unused_tables.check(manifest, self.root, _near(self.train), list(listings.values()), scan)
        _check_subjects(manifest, scan)
        _check_classes(manifest, scan)
        if unused := scan.unused:
            scan.notes.append(
                f"Files that are not named as images are not used ({len(unused):,}, such as "
                f"{unused[0]})."
            )
        notes, ambiguities = (
            tuple(dict.fromkeys(scan.notes)),
            tuple(dict.fromkeys(scan.ambiguities)),
        )
        return dataclasses.replace(
            manifest, notes=notes, tables=tuple(scan.tables), ambiguities=ambiguities
        )

    def _for(self, role: str, scan: Scan) -> Scan:
        """The scan of one of the places."""
        place = (role == VALIDATION and self.validation) or self.train
        return dataclasses.replace(scan, role=role, near=_near(place), is_certain=place.is_certain)

    def _as_found(self, listings: dict[str, Listing], scan: Scan) -> tables.Splits:
        """The splits by their own labels, their folders, or the label files that lie with them."""
        if VALIDATION not in listings:
            alone = dataclasses.replace(self._for(TRAIN, scan), is_alone=True)
            return tables.divided([self._tagged(listings[TRAIN], alone)], scan)
        held = self._tagged(listings[VALIDATION], self._for(VALIDATION, scan))
        train = by_path.tag_images(listings[TRAIN], self._for(TRAIN, scan))
        if not (train.roles or held.roles):
            if held.origin == train.origin and held.origin.suffix in search.SUFFIXES:
                _require_told_apart(train, held)
            return train, held
        both = (train, TRAIN), (held, VALIDATION)
        parts = [own._replace(roles=own.roles or [role] * len(own.split)) for own, role in both]
        return tables.divided(parts, scan)

    def _by_tables(self, listings: dict[str, Listing], scan: Scan) -> tables.Splits:
        """The splits as `data.labels` says. One that it is silent on keeps its own labels."""
        homes = {VALIDATION: listings[TRAIN]} if self.is_only_validation else listings
        listed = [path for place in self.places for path in place.paths]
        pool = tables.Pool(self.root, homes, listed, scan)
        train, held = pool.divided(self.label_file, self._own_classes(listings, scan))
        if held is None and VALIDATION in listings and not pool.has_used(VALIDATION):
            unstated = dataclasses.replace(scan, options=scan.options._replace(labels=None))
            held = self._tagged(listings[VALIDATION], self._for(VALIDATION, unstated))
        return (held, None) if self.is_only_validation and train is None else (train, held)

    def _own_classes(self, listings: dict[str, Listing], scan: Scan) -> tables.Known:
        """The classes that the data has without the table, if it can be read so."""
        quiet = dataclasses.replace(
            scan,
            notes=[],
            tables=[],
            ambiguities=[],
            unmatched={},
            numbering={},
            options=LayoutOptions(class_level=scan.options.class_level, accept=scan.options.accept),
        )
        with contextlib.suppress(DataError):
            if TRAIN in listings and not scan.options.multi_label:
                manifest = self._labelled(*self._as_found(listings, quiet), quiet)
                counts = np.add(
                    manifest.class_counts(manifest.train),
                    manifest.class_counts(manifest.validation),
                )
                return dict(zip(manifest.classes, counts.tolist(), strict=True))
        return {}

    def _tagged(self, listing: Listing, scan: Scan) -> Listing:
        """Tags the split that `label_file` is for."""
        tagged = by_path.tag_images(listing, dataclasses.replace(scan, label_file=self.label_file))
        if self.label_file and not listing.images:
            raise DataError(
                f"{listing.origin} has labels of its own, which {self.label_file} cannot replace. "
                "Leave out validation_labels."
            )
        return tagged

    def _labelled(self, train: Listing | None, held: Listing | None, scan: Scan) -> Manifest:
        """The manifest of those splits. The classes are the training split's, if there is one."""
        train, held = mended([train, held], scan)
        first = train or held
        assert first is not None
        classes = (
            LabelSets(first)
            if scan.options.multi_label
            else ClassMap(first, held, self._for(TRAIN, scan))
        )
        nothing = first.split.take(np.arange(0))
        splits = [classes.label(listing) if listing else nothing for listing in (train, held)]
        format = " + ".join(dict.fromkeys(listing.format for listing in (train, held) if listing))
        return Manifest(format, classes.names, splits[0], splits[1], label_sets=classes.label_sets)


def _list(place: Place, scan: Scan) -> Listing:
    listing = place.format.scan(place.paths, scan)
    if not scan.options.labels:
        for rival in place.rivals:
            use = "trained or validated on" if names.is_test(Path(rival).name) else "used"
            scan.notes.append(f"{rival} is not {use}.")
    listing = without_masks(_without_skipped(listing, scan), scan)
    if place.is_certain and not len(listing.split) and not scan.options.labels:
        raise DataError(f"{place.paths[0]} holds no {scan.role} images. Check that it is whole.")
    return listing


def _without_skipped(listing: Listing, scan: Scan) -> Listing:
    if not (given := scan.options.skip_folders) or not listing.images:
        return listing
    kept = [n for n, image in enumerate(listing.images) if not scan.options.skips(image)]
    scan.notes.append(
        f"{flag('skip_folders', given)} leaves out {len(listing.images) - len(kept):,} of the "
        f"images in {listing.origin}."
    )
    return listing.only(kept)


def _check_subjects(manifest: Manifest, scan: Scan) -> None:
    """A user who has named the column means it. Otherwise the data's own splits may be meant."""
    train, validation = manifest.splits
    named = scan.options.split_by and not scan.options.ignores_subjects
    if named and not (train.subjects.any() or validation.subjects.any()):
        raise DataError(
            f"data.split_by is {scan.options.split_by}, and no table gives the images such ids. "
            f"Add {flag('labels', 'FILE')}."
        )
    if (
        not named
        and (shared := np.isin(train.subjects, validation.subjects) & (train.subjects > 0)).any()
    ):
        scan.report_ambiguity(
            SHARED_SUBJECTS,
            "Some training images have the same patient or other id as validation "
            f"images ({shared.sum():,}, such as {train.name(int(shared.argmax()))}), so they would "
            f"be left out of training. To train on them, add {flag('split_by', NO_COLUMN)}.",
        )


def _check_classes(manifest: Manifest, scan: Scan) -> None:
    """A table's numbers can make a class that no training image has."""
    if scan.tables and all(map(len, manifest.splits)):
        counts = zip(manifest.classes, *map(manifest.class_counts, manifest.splits), strict=True)
        if unseen := [name for name, trained, held in counts if held and not trained]:
            scan.report_ambiguity(
                "validation_classes",
                f"{unseen[0]} is the class of some validation images, and of no training image. "
                f"Correct that label in the table, or leave those images out.",
            )


def _require_told_apart(train: Listing, held: Listing) -> None:
    """One label file can serve both splits only if no row could mean either."""
    own, theirs = (
        set(map(os.path.basename, split.paths(np.arange(len(split)))))
        for split in (train.split, held.split)
    )
    has_folders = train.origin.is_file() and re.search(rb"[/\\]", train.origin.read_bytes())
    if own & theirs and not has_folders:
        raise DataError(
            f"Both splits have a {os.fsdecode(min(own & theirs))}, and {train.origin} does not say "
            "which it means. Give each split its own file, such as train.csv and val.csv."
        )


def _near(place: Place) -> list[Path]:
    """Where label files may be: in the split's folder, beside it, and up through Kaggle's tree."""
    first = place.paths[0]
    near = [first] if first.is_dir() else [first.parent]
    if first.is_dir() or first.name == "data.mdb" or role_of(near[0].name):
        near.append(near[0].parent)
    while near[-1].name in _KAGGLE_LEVELS:
        near.append(near[-1].parent)
    return [folder for folder in near if with_retries(names.peek, folder)]  # Others are forbidden.
