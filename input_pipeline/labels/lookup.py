"""Which image a table's cell means: a name with or without its folders and its extension."""

import abc
import collections
import functools
import itertools
import operator
import os
import re
import urllib.parse
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from input_pipeline import names
from input_pipeline.labels import text
from input_pipeline.options import LayoutOptions
from rn50.buckets.paths import is_in_bucket

_UPLOAD_PREFIX = re.compile(r"/upload/\d+/[0-9a-f]{8}-")  # Label Studio adds it to a file's name.


class Lookup(abc.ABC):
    """Finds examples by name. An example is a position in `images`, which has their paths."""

    images: Sequence[str]

    def find(self, name: str, role: str | None = None) -> list[int]:
        """The examples that a path or a URL could mean, in a row that is of that split."""
        found = self._at(name, role) or next(
            filter(None, (self._at(p, role) for p in paths_in(name))), []
        )
        if not found and _UPLOAD_PREFIX.search(name):
            found = self._by_uploaded_name.get(
                _UPLOAD_PREFIX.split(urllib.parse.unquote(name))[-1], []
            )
        if len(found) > 1:  # Such as a photo and its mask.
            return [e for e in found if self.images[e].endswith(os.path.splitext(name)[1])] or found
        return found

    @functools.cached_property
    def _by_uploaded_name(self) -> dict[str, list[int]]:
        """Label Studio turns spaces into underscores, and drops brackets and the like."""
        by_name = collections.defaultdict(list)
        for example, image in enumerate(self.images):
            by_name[re.sub(r"[^-\w.]", "", os.path.basename(image).replace(" ", "_"))].append(
                example
            )
        return by_name

    @abc.abstractmethod
    def _at(self, name: str, role: str | None) -> list[int]: ...


def paths_in(url: str) -> Iterator[str]:
    """The paths that a cell may stand for, if it is a URL as annotation tools write them."""
    if re.search(r"%\w\w|\?", url):
        path = re.sub(r"^.*\?(d|fileuri)=", "", url).partition("?")[0]
        yield urllib.parse.unquote(path)
        yield urllib.parse.unquote_plus(path)


class InOneSplit(Lookup):
    """The `Lookup` for the images of one split, whose label file may have other splits' rows."""

    def __init__(self, images: Sequence[str], role: str | None, options: LayoutOptions) -> None:
        self.images = images
        self._role_of = options.role_of
        self._role = role
        self._by_stem = collections.defaultdict(list)
        for example, image in enumerate(images):
            self._by_stem[names.stem(image)].append(example)

    def _at(self, name: str, role: str | None) -> list[int]:
        """Folders count only where they tell some apart."""
        found, whole = self._by_stem.get(names.stem(name), []), "/" + name.replace("\\", "/")
        folder = whole.rpartition("/")[0].rpartition("/")[2]
        if self._role and names.is_split(folder) and self._role_of(folder) != self._role:
            return [
                e for e in found if whole.endswith(f"/{self.images[e]}") and "/" in self.images[e]
            ]
        if len(found) > 1:
            paths = {example: f"/{self.images[example]}" for example in found}
            return [e for e, p in paths.items() if whole.endswith(p) or p.endswith(whole)] or found
        return found


class Anywhere(Lookup):
    """The `Lookup` for a table that the user has named, whose images may lie in any folders.

    `images` are paths from `root`, and gain any file elsewhere that a row gives a path to, from
    `root` or from `table_folder`. `homes` are the splits whose folders they lie in.
    """

    def __init__(
        self,
        images: Sequence[str],
        homes: Sequence[str | None],
        aliases: Mapping[str, int],
        root: Path,
        options: LayoutOptions,
    ) -> None:
        self._role_of = options.role_of
        self.images: list[str] = list(images)
        self.homes = list(homes)
        self.table_folder = self._root = root
        self._real_root = os.path.realpath(root)
        self._exact = collections.defaultdict(list, {a: [e] for a, e in aliases.items()})
        self._by_tail = collections.defaultdict(list)
        self._by_number = collections.defaultdict(list)  # Spreadsheets drop an id's leading zeros.
        for example, image in enumerate(images):
            parts = _parts(image)
            for tail in {parts[-1:], parts[-2:]}:
                self._by_tail[tail].append(example)
            if parts[-1].isdecimal():
                self._by_number[parts[-1].lstrip("0") or "0"].append(example)
            for form in {image, image if image.isprintable() else text.as_written(image)}:
                self._exact[form].append(example)
        self._folders = {tail[0] for tail in self._by_tail if len(tail) > 1}

    def _at(self, name: str, role: str | None) -> list[int]:
        """The file at that path, or else those most like it."""
        path = text.unguarded(name)
        found = self._exact.get(path) or self._file_at(path) or self._most_like(_parts(path))
        found = found or self._by_number.get(path, [])
        if len(found) > 1:
            role = next(filter(None, map(self._role_of, _parts(path)[:-1])), role)
            at_home = [example for example in found if role and self.homes[example] == role]
            return at_home or [e for e in found if role and self._top(e) == role] or found
        # Where the splits share names, a missing image is not its namesake in another split.
        if found and role in (names.TRAIN, names.VALIDATION) and len(_parts(path)) == 1:
            home = self._split_of(found[0])
            pair = {home} if home == names.UNUSED else {home, role}
            if home != role and any(pair <= splits for splits in self._splits_with_namesakes):
                return []
        return found

    def _split_of(self, example: int) -> str | None:
        is_apart = names.is_test(self.images[example].rpartition("/")[0].partition("/")[0])
        return self.homes[example] or self._top(example) or (names.UNUSED if is_apart else None)

    def _top(self, example: int) -> str | None:
        return self._role_of(self.images[example].partition("/")[0], exactly=True)

    @functools.cached_property
    def _splits_with_namesakes(self) -> set[frozenset[str]]:
        namesakes = (found for tail, found in self._by_tail.items() if len(tail) == 1 < len(found))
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

    def _most_like(self, parts: tuple[str, ...]) -> list[int]:
        """A missing cat/1.jpg is never taken for dog/1.jpg. Another machine's folder may differ."""
        is_known = len(parts) > 1 and parts[-2] in self._folders
        found = self._by_tail.get(parts[-2:] if is_known else parts[-1:], [])
        if is_known and len(found) > 1:
            shared = [_shared_tail(parts, _parts(self.images[example])) for example in found]
            most = max(shared)
            return [example for example, n in zip(found, shared, strict=True) if n == most]
        return found


def _parts(path: str) -> tuple[str, ...]:
    return (*names.folders(path), names.stem(path))


def _shared_tail(one: Sequence[str], other: Sequence[str]) -> int:
    return sum(itertools.takewhile(bool, map(operator.eq, reversed(one), reversed(other))))
