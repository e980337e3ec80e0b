"""From what a user typed, a path or a TFDS name, to a manifest."""

import contextlib
import dataclasses
import os
import re
import shlex
from collections.abc import Callable
from pathlib import Path

import numpy as np

from input_pipeline import names
from input_pipeline.errors import (
    DataError,
    NoTestSplitError,
    NotInPlaceError,
    naming_unreadable_files,
)
from input_pipeline.formats import folders
from input_pipeline.indexing import discovery, manifest_file, tables, unused_tables
from input_pipeline.indexing.classes import ClassMap, LabelSets, mended, without_masks
from input_pipeline.indexing.discovery import Place, Places
from input_pipeline.labels import by_path, corrections, search
from input_pipeline.listing import MAX_TABLE_BYTES, Listing, Scan
from input_pipeline.manifest import Manifest
from input_pipeline.names import TRAIN, VALIDATION, role_of
from input_pipeline.options import NO_COLUMN, LayoutOptions, flag
from input_pipeline.parallel import Progress, no_progress
from rn50.buckets.paths import absolute, as_path, scandir
from rn50.store import with_retries

_TFDS_NAME = re.compile(r"[a-zA-Z]\w*(/[\w.-]+)?(:\d+\.\d+\.\d+)?")  # name/config:version
_MOST_AMBIGUITIES = 5
_KAGGLE_LEVELS = ("CLS-LOC", "Data", "ILSVRC")


@dataclasses.dataclass(frozen=True)
class Source:
    """A dataset that has been found and recognised, but not yet scanned."""

    train: Place
    validation: Place | None
    label_file: Path | None  # For the validation split, or for a lone one.
    typed: tuple[str, str | None]
    root: Path  # The folder that was given, or that of the file which was.
    options: LayoutOptions
    is_output: Callable[[Path], bool]  # Whether rn50 wrote that file, which is then never read.
    is_only_validation: bool = False  # Then `train` is that split.
    corrections: Path | None = None

    def index(
        self,
        cache_dir: Path | None,
        progress: Progress = no_progress,
        scratch: Path | None = None,
        unchecked: bool = False,
    ) -> Manifest:
        """Every labelled image, in the splits that the data itself has, from the cache or a scan.

        `scratch` is a folder for copies of the formats that cannot be read in place.
        """
        key = repr(
            [self.label_file, self.root, self.options, *(place[1:] for place in self.places)]
        )
        with naming_unreadable_files():  # The folders beside the data change too often to stamp.
            key += repr(with_retries(self._tables_beside))
        if not (manifest := cache_dir and manifest_file.load_cached(cache_dir, key)):
            scan = Scan(
                TRAIN,
                options=self.options,
                scratch=scratch,
                progress=progress,
                is_output=self.is_output,
            )
            try:
                with naming_unreadable_files():
                    manifest = with_retries(self._scan, scan)
            except NotInPlaceError as error:
                raise DataError(
                    f"{error} Convert it once, and then use DIR:\n"
                    f"  rn50 prepare {self.flags()} --output=DIR"
                ) from error
            except DataError as error:  # An ambiguity may well be its cause.
                said = [*(ambiguity.message for ambiguity in scan.ambiguities[:1]), str(error)]
                kind = NoTestSplitError if isinstance(error, NoTestSplitError) else DataError
                raise kind("\n".join(said)) from error
            if cache_dir:
                manifest_file.store_cached(cache_dir, key, manifest, scan.stamps)
        if self.corrections:
            with naming_unreadable_files():
                manifest = with_retries(corrections.applied, manifest, self.corrections, self.root)
        ambiguities = [one for one in manifest.ambiguities if one.kind not in self.options.accepted]
        if ambiguities and not unchecked:
            kinds, messages = zip(*ambiguities[:_MOST_AMBIGUITIES], strict=True)
            raise DataError(
                "\n".join(
                    [*messages, f"To go on with that reading, add {self.options.accepting(*kinds)}"]
                )
            )
        return manifest

    def flags(self) -> str:
        """The flags that give this source to `rn50 eval` or `rn50 prepare`."""
        given: dict[str, object] = {"data": self.typed[0], "validation_path": self.typed[1]}
        given |= {"validation_labels": self.label_file, **self.options._asdict()}
        given["corrections"] = self.corrections
        given["validation_split"] = self.options.validates_on_test and names.TEST
        if self.options.labels == _typed(self.typed[0]):
            del given["labels"]
        for key, value in given.items():
            if isinstance(value, Path) and value.is_relative_to(Path.cwd()):
                given[key] = value.relative_to(Path.cwd())
        return " ".join(f"--{k}={shlex.quote(str(v))}" for k, v in given.items() if v)

    @property
    def places(self) -> list[Place]:
        """The place of each split that it has."""
        return [self.train, self.validation] if self.validation else [self.train]

    def holds(self, path: Path) -> bool:
        """Whether something written at `path` would lie in the data, or replace a table of it."""
        if path.resolve() in [
            file.resolve() for file in (self.options.labels, self.label_file) if file
        ]:
            return True
        roots = [p for place in self.places if place.paths[0].is_dir() for p in place.paths]
        if self.options.labels == _typed(self.typed[0]):
            return names.is_image(path.name) and path.resolve().is_relative_to(self.root.resolve())
        roots += [_typed(typed) for typed in self.typed if typed]
        return any(
            root.is_dir() and path.resolve().is_relative_to(root.resolve()) for root in roots
        )

    def _tables_beside(self) -> list[str]:
        beside = (entry for folder in _near(self.train)[1:] for entry in names.peek(folder))
        tables_found = (e.path for e in beside if e.name.lower().endswith(search.SUFFIXES))
        return sorted(path for path in tables_found if not self.is_output(as_path(path)))

    def _scan(self, scan: Scan) -> Manifest:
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
        if held.origin == train.origin and held.origin.suffix in search.SUFFIXES:
            _require_told_apart(train, held)
        if not (train.roles or held.roles):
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
            else ClassMap(first, self._for(TRAIN, scan))
        )
        nothing = first.split.take(np.arange(0))
        splits = [classes.label(listing) if listing else nothing for listing in (train, held)]
        format = " + ".join(dict.fromkeys(listing.format for listing in (train, held) if listing))
        return Manifest(format, classes.names, splits[0], splits[1], label_sets=classes.label_sets)


def locate(
    path: str,
    validation_path: str | None = None,
    validation_labels: str | None = None,
    options: LayoutOptions | None = None,
    is_output: Callable[[Path], bool] = lambda _: False,
    corrected_by: str | None = None,
) -> Source:
    """Finds the dataset that `path` means. A file or folder wins over a TFDS name. It is quick.

    An audit's table names only a few images, so as the `labels` it is taken for corrections.
    """
    with naming_unreadable_files():
        options, label_file = (
            options or LayoutOptions(),
            with_retries(_label_file, validation_labels),
        )
        table = with_retries(_label_file, corrected_by)
        if not table and (table := with_retries(_audit_table, options.labels)):
            options = options._replace(labels=None)
        source = with_retries(_locate, path, validation_path, label_file, options, is_output)
        return dataclasses.replace(source, corrections=table)


def _locate(
    path: str,
    validation_path: str | None,
    label_file: Path | None,
    options: LayoutOptions,
    is_output: Callable[[Path], bool],
) -> Source:
    top = _resolve(path)
    root = top if top.is_dir() else top.parent
    options = options._replace(labels=_label_file(options.labels))
    if top.is_file() and top.suffix.lower() in tables.SUFFIXES and not options.labels:
        options, places = options._replace(labels=top), tables.places_beside(top, options)
    else:
        places = (_for_a_table if options.labels else discovery.find)(top, options)
    train, validation = places.get(TRAIN) or places.get(None), places.get(VALIDATION)
    if validation_path:
        others = discovery.find(_resolve(validation_path), options)
        validation = others.get(VALIDATION) or next(iter(others.values()))
        validation = validation._replace(is_certain=True)
    rest = label_file, (path, validation_path), root, options, is_output
    if train is None:
        return Source(places[VALIDATION], None, *rest, is_only_validation=True)
    return Source(train, validation, *rest)


def _for_a_table(path: Path, options: LayoutOptions) -> Places:
    """Where the images of a table may lie. Any folder will do, if it is no known layout."""
    whole: Places = {None: Place(folders, (path,))}
    try:
        places = discovery.find(path, options)
    except DataError:
        if path.is_dir():
            return whole
        raise
    is_packed = any(place.format in discovery.TO_PREPARE for place in places.values())
    is_loose = is_packed and path.is_dir() and names.holds_images(path, discovery.CLASS_DEPTH)
    lacks_train = (
        path.is_dir() and list(places) == [VALIDATION] and places[VALIDATION].format is folders
    )
    return whole if is_loose or lacks_train else places


def _typed(typed: str | Path) -> Path:
    return as_path(os.path.expanduser(typed)).absolute()


def _label_file(typed: str | Path | None) -> Path | None:
    path = _typed(typed) if typed else None
    if path and not path.exists():
        raise DataError(f"The label file {path} does not exist. Correct its path.")
    return path


def _audit_table(typed: str | Path | None) -> Path | None:
    path = _label_file(typed)
    is_table = path and path.is_file() and path.stat().st_size <= MAX_TABLE_BYTES
    return path if path and is_table and corrections.are_findings(path.read_bytes(), path) else None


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
            "shared_subjects",
            "Some training images have the same patient or other id as validation "
            f"images ({shared.sum():,}, such as {train.name(int(shared.argmax()))}), so they would "
            f"be left out of training. To train on them, add {flag('split_by', NO_COLUMN)}.",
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
    return [folder for folder in near if _may_list(folder)]


def _may_list(folder: Path) -> bool:
    """`os.access` would also say no for a passing error of the storage."""
    try:
        with_retries(lambda: next(scandir(folder), None))
    except PermissionError:
        return False
    return True


def _resolve(typed: str) -> Path:
    path = absolute(typed)
    if path.exists():
        return path
    if not _TFDS_NAME.fullmatch(typed):
        raise DataError(f"The data path {path} does not exist. {discovery.WHAT_TO_GIVE}")
    data_dir = _typed(os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets")
    if (folder := data_dir / typed.replace(":", "/")).is_dir():
        return folder
    if typed.partition(":")[0] == "imagenet2012":
        raise DataError(
            f"This run wants ImageNet, and TFDS's imagenet2012 is not prepared in {data_dir}.\n"
            "  If you have it in any form, pass --config.data.path=DIR, or set TFDS_DATA_DIR.\n"
            "  If not, download ILSVRC2012_img_train.tar, ILSVRC2012_img_val.tar and\n"
            "  ILSVRC2012_devkit_t12.tar.gz from image-net.org into one folder, and pass that."
        )
    raise DataError(
        f"There is no folder {path}, and no prepared TFDS dataset {typed} in {data_dir}. "
        "Correct the path, or set TFDS_DATA_DIR."
    )
