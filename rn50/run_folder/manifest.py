"""`manifest.npz`: the images that a run trains and validates on, which it keeps for good."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from input_pipeline.indexing import digests, manifest_file
from input_pipeline.indexing.digests import Seen
from input_pipeline.manifest import Manifest, Split
from rn50 import files
from rn50.buckets.paths import as_path
from rn50.store import Store


class RunManifest(NamedTuple):
    """A run's splits, with what it takes to know its data again."""

    manifest: Manifest
    listing: str | None  # The data's fingerprint before any image was held out or left out.
    roots: Sequence[Path]  # Where the data's two splits lay, and then the data itself.
    earlier: Seen = Seen()  # What the weights were trained on before these splits.

    @classmethod
    def read(cls, run: Store) -> Self | None:
        """The run's own, or None if it is absent or damaged."""
        if not (found := manifest_file.parsed(run.read(files.MANIFEST))):
            return None
        manifest, header, arrays = found
        files.check_version(files.MANIFEST, header["format_version"], run.path / files.MANIFEST)
        earlier = Seen(arrays["earlier"], subjects=arrays.get("earlier_subjects", Seen().subjects))
        return cls(manifest, header["listing"], list(map(as_path, header["roots"])), earlier)

    def write(self, run: Store) -> None:
        """Stores it in that folder."""
        header = {"listing": self.listing, "roots": list(map(str, self.roots))}
        content = manifest_file.serialized(
            self.manifest,
            files.versioned(files.MANIFEST, header),
            earlier=self.earlier.trained,
            earlier_subjects=self.earlier.subjects,
        )
        run.write(files.MANIFEST, content)

    @property
    def seen(self) -> Seen:
        """The images that the run's weights know. A copy that it validates on counts as that."""
        train, validation = (digests.of(split) for split in self.manifest.splits)
        is_own = ~np.isin(digests.identities(train), digests.identities(validation))
        trained = np.concatenate([self.earlier.trained, train[is_own & (train[:, 0] > 0)]])
        subjects = np.union1d(self.earlier.subjects, self.manifest.train.subjects)
        return Seen(
            np.unique(trained, axis=0),
            validation[validation[:, 0] > 0],
            subjects[subjects > 0],
            digests.paths_of(self.manifest.train.take(np.flatnonzero(is_own))),
        )

    def renewed(self) -> Self:
        """The same, and aware of any images that have been replaced under their old names."""
        manifest = digests.renewed(self.manifest)
        is_same = np.array_equal(manifest.train.digests, self.manifest.train.digests)
        return self._replace(manifest=manifest, earlier=self.earlier if is_same else self.seen)

    def moved_to(self, roots: Sequence[Path]) -> Self:
        """The same for data that now has those `roots`."""

        def moved(split: Split, likeliest: int) -> Split:
            places = [(self.roots[n], roots[n]) for n in (likeliest, 1 - likeliest, 2)]
            found = (
                new / split.root.relative_to(old)
                for old, new in places
                if split.root.is_relative_to(old)
            )
            return dataclasses.replace(split, root=next(found, split.root))

        train, validation = moved(self.manifest.train, 0), moved(self.manifest.validation, 1)
        manifest = dataclasses.replace(self.manifest, train=train, validation=validation)
        return self._replace(manifest=manifest, roots=roots)
