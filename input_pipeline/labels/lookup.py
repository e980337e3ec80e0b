"""Which image a table's cell means: a name with or without its folders and its extension."""

import collections
import functools
import itertools
import operator
import os
import re
import urllib.parse
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from input_pipeline import names
from input_pipeline.labels import text
from input_pipeline.options import LayoutOptions
from rn50.buckets.paths import is_in_bucket

_UPLOAD_PREFIX = re.compile(r"/upload/\d+/[0-9a-f]{8}-")  # Label Studio adds it to a file's name.

_Index = dict[Hashable, list[int]]


class Lookup:
    """Finds examples by name. An example is a position in `images`, which has their paths.

    `homes` are the splits whose folders the images lie in, where that is known. Spreadsheets drop
    an id's leading zeros, so 7 means 007.jpg unless it `needs_zeros`.
    """

    def __init__(
        self,
        images: Sequence[str],
        homes: Sequence[str | None],
        options: LayoutOptions,
        needs_zeros: bool = False,
    ) -> None:
        self._needs_zeros = needs_zeros
        self.images, self.homes, self._role_of = list(images), list(homes), options.role_of
        self._by_stem = _index(map(names.stem, images))
        parents = {image.rpartition("/")[0] for image in images}
        self._folders = {names.parent(f"{parent}/") for parent in parents} - {""}
        self.has_several_folders = len(parents) > 1

    def find(self, cell: str, role: str | None = None) -> list[int]:
        """The examples that a path or a URL could mean, in a row that is of that split."""
        path = text.unguarded(cell)
        found = self._at(path, role)
        found = found or next(filter(None, (self._at(p, role) for p in paths_in(cell))), [])
        if not found and _UPLOAD_PREFIX.search(cell):
            uploaded = _UPLOAD_PREFIX.split(urllib.parse.unquote(cell))[-1]
            found = self._by_uploaded_name.get(uploaded, [])
        if len(found) > 1:  # Such as a photo and its mask.
            return [e for e in found if self.images[e].endswith(os.path.splitext(cell)[1])] or found
        return found

    def _at(self, path: str, role: str | None) -> list[int]:
        """The table may have the rows of other splits too, whose images are not listed here."""
        found, folder = self._most_like(path, role), names.parent(path)
        if folder not in self._folders and names.is_split(folder):
            return [e for e in found if self.homes[e] in (None, self._role_of(folder))]
        return found

    def _most_like(self, path: str, role: str | None) -> list[int]:
        """A missing cat/1.jpg is never taken for dog/1.jpg. Another machine's folder may differ."""
        stem, folder = names.stem(path), names.parent(path)
        if folder in self._folders:
            found = self._by_folder_and_stem.get((folder, stem), [])
        else:
            found = self._by_stem.get(stem, [])
        if not found and path.isdecimal() and not self._needs_zeros:
            found = self._by_number.get(path, [])
        if len(found) < 2:
            return found
        if folder in self._folders:
            shared = [_shared_folders(path, self.images[example]) for example in found]
            found = list(itertools.compress(found, map(max(shared).__eq__, shared)))
        role = next(filter(None, map(self._role_of, names.folders(path))), role)
        at_home = [example for example in found if role and self._split_of(example) == role]
        return at_home or [e for e in found if f"/{path}".endswith(f"/{self.images[e]}")] or found

    def _split_of(self, example: int) -> str | None:
        top = self.images[example].rpartition("/")[0].partition("/")[0]
        unused = names.UNUSED if names.is_test(top) else None
        return self.homes[example] or self._role_of(top, exactly=True) or unused

    @functools.cached_property
    def _by_folder_and_stem(self) -> _Index:
        return _index((names.parent(image), names.stem(image)) for image in self.images)

    @functools.cached_property
    def _by_number(self) -> _Index:
        return _index(names.stem(image).lstrip("0") or "0" for image in self.images)

    @functools.cached_property
    def _by_uploaded_name(self) -> _Index:
        """Label Studio turns spaces into underscores, and drops brackets and the like."""
        files = (os.path.basename(image).replace(" ", "_") for image in self.images)
        return _index(re.sub(r"[^-\w.]", "", file) for file in files)


class Anywhere(Lookup):
    """The `Lookup` for a table that the user has named, whose images may lie in any folders.

    `images` are paths from `root`, and gain any file elsewhere that a row gives a path to, from
    `root` or from `table_folder`.
    """

    def __init__(
        self,
        images: Sequence[str],
        homes: Sequence[str | None],
        aliases: Mapping[str, int],
        root: Path,
        options: LayoutOptions,
    ) -> None:
        super().__init__(images, homes, options)
        self.table_folder = self._root = root
        self._real_root = os.path.realpath(root)
        self._exact = collections.defaultdict(list, {a: [e] for a, e in aliases.items()})
        for example, image in enumerate(images):
            for form in {image, image if image.isprintable() else text.as_written(image)}:
                self._exact[form].append(example)

    def _at(self, path: str, role: str | None) -> list[int]:
        """The file at that path, or else those most like it."""
        found = self._exact.get(path) or self._file_at(path) or self._most_like(path, role)
        if len(found) > 1:
            return [example for example in found if role and self.homes[example] == role] or found
        # Where the splits share names, a missing image is not its namesake in another split.
        if found and role in (names.TRAIN, names.VALIDATION) and not names.folders(path):
            home = self._split_of(found[0])
            pair = {home} if home == names.UNUSED else {home, role}
            if home != role and any(pair <= splits for splits in self._splits_with_namesakes):
                return []
        return found

    @functools.cached_property
    def _splits_with_namesakes(self) -> set[frozenset[str]]:
        namesakes = (found for found in self._by_stem.values() if len(found) > 1)
        homes = {frozenset(filter(None, map(self._split_of, found))) for found in namesakes}
        return {splits for splits in homes if len(splits) > 1}

    def _file_at(self, name: str) -> list[int]:
        for base in dict.fromkeys((self._root, self.table_folder)) if names.is_image(name) else ():
            path = os.path.join(base, name.replace("\\", "/"))
            if found := self._exact.get(os.path.relpath(path, self._root)):
                return found
            if not is_in_bucket(self._root) and os.path.isfile(path):
                folder, file = os.path.split(path)
                own = os.path.relpath(os.path.join(os.path.realpath(folder), file), self._real_root)
                if own not in self._exact:
                    self._exact[own].append(len(self.images))
                    self.images.append(own)
                    self.homes.append(None)
                return self._exact[own]
        return []


def paths_in(url: str) -> Iterator[str]:
    """The paths that a cell may stand for, if it is a URL as annotation tools write them."""
    if re.search(r"%\w\w|\?", url):
        path = re.sub(r"^.*\?(d|fileuri)=", "", url).partition("?")[0]
        yield urllib.parse.unquote(path)
        yield urllib.parse.unquote_plus(path)


def _index(keys: Iterable[Hashable]) -> _Index:
    index = collections.defaultdict(list)
    for example, key in enumerate(keys):
        index[key].append(example)
    return index


def _shared_folders(one: str, other: str) -> int:
    pairs = map(operator.eq, reversed(names.folders(one)), reversed(names.folders(other)))
    return sum(itertools.takewhile(bool, pairs))
