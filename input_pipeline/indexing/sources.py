"""From what a user typed, a path or a TFDS name, to a dataset that can be indexed."""

import dataclasses
import os
import re
import shlex
from collections.abc import Callable
from pathlib import Path

from input_pipeline import names
from input_pipeline.errors import (
    DataError,
    NoTestSplitError,
    NotInPlaceError,
    naming_unreadable_files,
)
from input_pipeline.formats import folders
from input_pipeline.indexing import discovery, manifest_file, tables
from input_pipeline.indexing.discovery import Place, Places
from input_pipeline.indexing.scanning import Whereabouts
from input_pipeline.labels import corrections
from input_pipeline.listing import MAX_TABLE_BYTES, Scan
from input_pipeline.manifest import Manifest
from input_pipeline.names import TRAIN, VALIDATION
from input_pipeline.options import LayoutOptions
from input_pipeline.parallel import Progress, no_progress
from rn50.buckets.paths import absolute, as_path
from rn50.store import with_retries

_TFDS_NAME = re.compile(r"[a-zA-Z]\w*(/[\w.-]+)?(:\d+\.\d+\.\d+)?")  # name/config:version
_MOST_AMBIGUITIES = 5


@dataclasses.dataclass(frozen=True, kw_only=True)
class Source(Whereabouts):
    """A dataset that has been found and recognised, but not yet scanned."""

    typed: tuple[str, str | None]
    options: LayoutOptions
    is_output: Callable[[Path], bool]  # Whether rn50 wrote that file, which is then never read.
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
            key += repr(with_retries(self.tables_beside, self.is_output))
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
                    manifest = with_retries(self.scanned, scan)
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

    def attempt(options: LayoutOptions) -> Source:
        label_file, table = _label_file(validation_labels), _label_file(corrected_by)
        options = options._replace(labels=_label_file(options.labels))
        if not table and _is_an_audits(options.labels):
            table, options = options.labels, options._replace(labels=None)
        top = _resolve(path)
        if top.is_file() and top.suffix.lower() in tables.SUFFIXES and not options.labels:
            options, places = options._replace(labels=top), tables.places_beside(top, options)
        else:
            places = (_for_a_table if options.labels else discovery.find)(top, options)
        train, validation = places.get(TRAIN) or places.get(None), places.get(VALIDATION)
        if validation_path:
            others = discovery.find(_resolve(validation_path), options)
            validation = others.get(VALIDATION) or next(iter(others.values()))
            validation = validation._replace(is_certain=True)
        return Source(
            train=train or places[VALIDATION],
            validation=validation if train else None,
            is_only_validation=not train,
            label_file=label_file,
            root=top if top.is_dir() else top.parent,
            typed=(path, validation_path),
            options=options,
            is_output=is_output,
            corrections=table,
        )

    with naming_unreadable_files():
        return with_retries(attempt, options or LayoutOptions())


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


def _is_an_audits(path: Path | None) -> bool:
    is_table = path and path.is_file() and path.stat().st_size <= MAX_TABLE_BYTES
    return bool(path and is_table and corrections.are_findings(path.read_bytes(), path))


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
