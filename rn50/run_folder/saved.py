"""What a run folder has saved. Only this module reads `config.json`, whichever release wrote it."""

import dataclasses
import functools
from collections.abc import Collection
from pathlib import Path
from typing import Self

from rn50 import files, store
from rn50.buckets.stores import store_at
from rn50.config import Config, migration, settings
from rn50.errors import InputError
from rn50.store import Store

_DATA_FACTS = {"train", "validation", "classes", "fingerprint"}
_RUNS_OWN = (
    *(files.METRICS, files.STATUS, files.STARTS, files.TIMES, files.BAD_IMAGES),
    *(files.OWNER, files.MANIFEST, files.REPORT, files.RESULTS, files.FEATURES),
)
# What a bundled recipe said before runs recorded what was asked, and says now.
_CORRECTED = {
    "data.crop_min_area": (0.08, 0.05),
    "data.eval_crop_fraction": (0.95, 224 / 235),
    "data.flip": (True, False),
}
_CORRECTED_IN_FINETUNE = {"label_smoothing": (0.1, 0.0)}  # For later runs too.


@dataclasses.dataclass(frozen=True)
class SavedRun:
    """A run folder as it was when it was read. The folder may be empty, or absent.

    `config.json` has each setting's value, and under `asked`, what the config said where that
    differs: `auto` for a pixel range that was measured, for example.
    """

    store: Store
    steps: list[int]  # Of its checkpoints.
    _record: files.Json

    @classmethod
    def read(cls, run: Store) -> Self:
        """Reads the folder's `config.json`, and lists its checkpoints."""
        return cls(run, files.saved_steps(run), files.read_json(run, files.CONFIG) or {})

    @classmethod
    def at(cls, folder: Path) -> Self:
        """As `read`, for a folder that must hold a run. Any other raises `InputError`."""
        with store.naming_errors(InputError, folder):
            run = cls.read(store_at(folder))
        if not (run.settings and run.data):
            raise InputError(
                f"{folder.absolute()} is not a run folder: it has no {files.CONFIG} of rn50's. "
                "Give the --workdir of a run that has started."
            )
        return run

    @functools.cached_property
    def settings(self) -> files.Json:
        """Every key with the run's value for it. It is empty without a sound `config.json`."""
        stored = self._record.get("config")
        return migration.completed(stored) if isinstance(stored, dict) else {}

    @property
    def config(self) -> Config:
        """The config that has those settings, but none of the user's own code."""
        settings.update(config := Config(), self.settings or migration.completed({}))
        return config

    @property
    def data(self) -> files.Json:
        """What `Dataset.describe` said of its data."""
        return dict(self._record.get("data", {}))

    @property
    def since(self) -> int:
        """The step after which the run has had its present data."""
        return int(self.data.get("since", 0))

    @property
    def predates_manifests(self) -> bool:
        """Whether it is from a release that kept only a fingerprint of its data."""
        return "asked" not in self._record

    @property
    def lists_as_first_release(self) -> bool:
        """For such a run, whether its images were listed as the first release listed them."""
        return bool(self._record["config"].get("data.legacy_scan", True))

    def status(self) -> files.Json:
        """Its `status.json`, as it is now."""
        return files.read_json(self.store, files.STATUS) or {}

    def results(self) -> files.Json:
        """Its `results.json`, which a run from `init_from` writes when it finishes."""
        return files.read_json(self.store, files.RESULTS) or {}

    def starts(self) -> list[files.Json]:
        """A record of each time that it was started."""
        return files.read_lines(self.store, files.STARTS)

    def rows(self) -> list[files.Json]:
        """The rows of its `metrics.jsonl`."""
        return files.read_lines(self.store, files.METRICS)

    def kept_settings(self, config: Config, overridden: Collection[str]) -> files.Json:
        """The values that the run began with, where the config still says what it said then."""
        now, then = settings.to_dict(config), self.settings
        if not (self.steps and then):
            return {}
        keys = migration.BEFORE_THE_KEY.keys() - self._record["config"].keys()
        corrections = dict(_CORRECTED_IN_FINETUNE if config.init_from else {})
        if self.predates_manifests:  # These are the keys whose values a later rn50 may change.
            corrections |= _CORRECTED
            keys |= {*["data.decoded_max_size"] * (not then["data.decoded_max_size"])}
        keys |= {key for key, pair in corrections.items() if (then[key], now[key]) == pair}
        asked = {key: value for key, value in now.items() if key in keys and key not in overridden}
        asked |= self._record.get("asked", {})
        return {
            key: then[key]
            for key, value in asked.items()
            if key in then and now.get(key) == value != then[key]
            if key not in config.named_changes
        }

    def require_no_foreign_files(self) -> None:
        """Raises `InputError` if it is no run's folder, and has a file that a run would replace."""
        if self._record or self.steps or files.read_json(self.store, files.OWNER):
            return
        present = self.store.names()
        for name in (name for name in _RUNS_OWN if name in present):
            raise InputError(
                f"{self.store.path / name} is another program's, and a run would replace it. Use "
                "another --workdir, or add --overwrite."
            )

    def require_same_run(self, config: Config, data: files.Json) -> list[str]:
        """Raises `InputError` if it holds another run. Returns the changes that are allowed."""
        folder, started = self.store.path, bool(self.steps)
        if not started and (saved := self.status().get("saved_step")):
            raise InputError(
                f"{folder} holds a run that saved step {saved}, but its checkpoints are gone or "
                "unreadable. Put them back, or use another --workdir, or delete the whole folder."
            )
        if not self.settings or not self.data.keys() >= _DATA_FACTS:
            if config.allow_changes is not True if started else files.CONFIG in self.store.names():
                raise InputError(
                    f"{folder / files.CONFIG} is missing, damaged or another program's. Use "
                    "another --workdir"
                    + (", or resume unchecked with --config.allow_changes." if started else ".")
                )
            return []
        changes = self._changes(config, data) if started else []
        is_final = config.probe or self.settings["probe"]  # A probe has no further step to take.
        if not all(config.allows_change_of(key) and not is_final for key, _ in changes):
            keys = ",".join(dict.fromkeys(key for key, _ in changes))
            can_go_on = not is_final and len(self.data["classes"]) == len(data["classes"])
            regardless = f", or resume regardless with --config.allow_changes={keys}" * can_go_on
            raise InputError(
                f"{folder} holds a different run: {'; '.join(what for _, what in changes)}. "
                f"Use another --workdir{regardless}."
            )
        return [what for _, what in changes]

    def _changes(self, config: Config, data: files.Json) -> list[tuple[str, str]]:
        """How the recipe and the data differ from the run's: each key, and the change in words."""
        before, now, own = self.settings, settings.to_dict(config), self.data
        free = {entry.key for entry in settings.entries(config) if entry.may_change}
        changes = [
            (key, f"{key} was {before.get(key)} and is {now.get(key)}")
            for key in now | before  # A user's own keys may come and go.
            if key not in free and before.get(key) != now.get(key)
        ]
        if own["fingerprint"] != data["fingerprint"]:
            changes.append(("data.path", f"the data was {_describe(own)} and is {_describe(data)}"))
        if (then := own.get("teacher")) != (found := data.get("teacher")):
            changes.append(("teacher", f"the teacher's checksum was {then} and is {found}"))
        sides = [described.get("decoded_side") for described in (own, data)]
        if sides[0] != sides[1]:
            then, found = (f"of {side} px" if side else "absent" for side in sides)
            changes.append(("data.path", f"the decoded squares were {then} and are {found}"))
        return changes


def _describe(data: files.Json) -> str:
    return (
        f"{data['train']:,} + {data['validation']:,} images in {len(data['classes']):,} classes "
        f"(fingerprint {data['fingerprint']})"
    )
