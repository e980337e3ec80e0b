"""The flags that commands share, and the help that lists them."""

import dataclasses
import difflib
import os
import sys
import textwrap
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from absl import flags

from rn50 import files, paths
from rn50.buckets.paths import as_path
from rn50.cluster import launchers
from rn50.cluster.launchers import Launch
from rn50.config import Config, settings
from rn50.errors import InputError
from rn50.outputs import Output

_LOCAL_FLAGS = ("config", "output", "report", "csv", "list", "picture")
_DATA_FLAGS = {
    **dict.fromkeys(("labels", "corrections"), "FILE"),
    **dict.fromkeys(("image_column", "label_column", "split_column"), "NAME"),
    "split_values": "PAIRS",
    "multi_label": "",
    "class_level": "N",
    "skip_folders": "NAMES",
    "split_by": "NAME",
    "accept": "KINDS",
    "validation_split": "NAME",
    "validation_path": "PATH",
    "validation_labels": "FILE",
}


class Options:
    """One command's absl flags. `--config.KEY` arguments are kept for `config_file.load`."""

    def __init__(self, command: str, usage: str) -> None:
        self.command = command
        self.usage = usage
        self.values = flags.FlagValues()
        self.shown: dict[str, str] = {}  # Each flag as it is typed, and what it does.
        self.overrides: list[str] = []
        self.paths: list[str] = []
        self.outputs: dict[str, Output] = {}  # By flag, once `check_outputs` has been called.
        self._takes_paths = self._needs_config = False
        self._suffixes: dict[str, Sequence[str]] = {}
        self._checks: list[Callable[[], object]] = []  # They run after the parsing.

    @property
    def config_name(self) -> str | None:
        """The value of `--config`, or None."""
        return self.values.config if self._takes_config else None

    @property
    def overridden_keys(self) -> set[str]:
        """The dotted keys that `--config.KEY` arguments set, or all those of a run's record."""
        if self._repeats_a_run:
            return {entry.key for entry in settings.entries(Config())}
        return {override.partition(".")[2].partition("=")[0] for override in self.overrides}

    @property
    def data_settings(self) -> dict[str, object]:
        """The keys of `config.data` that the flags of `add_data_flags` and the data's path set."""
        if "labels" not in self.values:
            return {}
        path = self.values.data if "data" in self.values else "".join(self.paths[:1])
        given = {"path": path} | {name: self.values[name].value for name in _DATA_FLAGS}
        return {f"data.{key}": value for key, value in given.items() if value}

    @property
    def _takes_config(self) -> bool:
        return "config" in self.values

    @property
    def _repeats_a_run(self) -> bool:
        return Path(self.config_name or "").name == files.CONFIG

    def text(self, name: str, shown_as: str, doc: str, default: str | None = None) -> None:
        """Declares a flag that takes a string. The help shows it as `--name=shown_as`."""
        flags.DEFINE_string(name, default, doc, self.values)
        self.shown[f"--{name}={shown_as}"] = doc

    def path(self, name: str, shown_as: str, doc: str, default: str | None = None) -> None:
        """Declares a flag that takes a path. Only data, weights and runs may be in a bucket."""

        def check() -> None:
            paths.refuse_url(self.values[name].value or "", f"--{name}=", name not in _LOCAL_FLAGS)

        self.text(name, shown_as, doc, default)
        self._checks.append(check)

    def output(self, name: str, shown_as: str, doc: str, *suffixes: str) -> None:
        """Declares a flag that names a file to write. By default, it ends as `shown_as` does."""
        self.path(name, shown_as, doc)
        self._suffixes[name] = suffixes or [Path(shown_as).suffix]

    def choice(
        self,
        name: str,
        shown_as: str,
        doc: str,
        choices: Collection[str],
        default: str | None = None,
    ) -> None:
        """Declares a flag that takes one of those words, in either case."""

        def check() -> None:
            if typed := self.values[name].value:
                if typed.lower() not in choices:
                    raise InputError(f"--{name}={typed} must be one of {', '.join(choices)}.")
                self.values[name].value = typed.lower()

        self.text(name, shown_as, doc, default)
        self._checks.append(check)

    def number(
        self,
        name: str,
        doc: str,
        default: int | None = None,
        least: int | None = 0,
        most: int | None = None,
    ) -> None:
        """Declares a flag that takes a whole number from `least` to `most`."""
        flags.DEFINE_integer(name, default, doc, least, most, self.values)
        self.shown[f"--{name}=N"] = doc

    def duration(self, name: str, doc: str, default: float) -> None:
        """Declares a flag that takes a number of seconds, from a tenth to a day."""
        flags.DEFINE_float(name, default, doc, 0.1, 86_400, self.values)
        self.shown[f"--{name}=N"] = doc

    def switch(self, name: str, doc: str) -> None:
        """Declares a flag that takes no value, and is off by default."""
        flags.DEFINE_boolean(name, False, doc, self.values)
        self.shown[f"--{name}"] = doc

    def take_paths(self, if_none: str | None = None, instead: str | None = None) -> None:
        """Has other arguments kept as `paths`. If one is needed, `if_none` is the message.

        A flag that can be given `instead` cannot be given as well.
        """

        def check() -> None:
            if if_none and bool(self.paths) == bool(instead and self.values[instead].value):
                raise InputError(if_none)

        self._takes_paths = True
        self._checks.append(check)

    def add_config_flag(self, required: bool = False) -> None:
        """Declares `--config` and `--config.KEY`."""
        bundled = ", ".join(paths.bundled_configs())
        self.path("config", "FILE", f"A config file, or a bundled one: {bundled}.")
        self.shown["--config.KEY=VALUE"] = "Changes one setting. --helpfull lists them all."
        self._needs_config = required

    def add_workdir_flag(self) -> None:
        """Declares `--workdir`, which `run_folder` reads."""
        self.path(
            "workdir", "DIR", "The run folder or bucket. By default, its config's name in runs/."
        )

    def run_folder(self) -> Path:
        """The folder that `--workdir` names, or else `runs/<config name>`."""
        file = Path(os.path.abspath(self.values.config))
        name = f"{file.parent.name}-again" if self._repeats_a_run else file.stem
        return as_path(os.path.expanduser(self.values.workdir or f"runs/{name}"))

    def add_overwrite_flag(self, what: str = "an output that you have made or edited") -> None:
        """Declares `--overwrite`, which `check_outputs` reads."""
        self.switch("overwrite", f"Replaces {what}.")

    def check_outputs(self) -> None:
        """Fills `outputs`. Raises `InputError` for a file that is not to be written."""
        for name, suffixes in self._suffixes.items():
            if typed := self.values[name].value:
                overwrite = self.values.overwrite
                self.outputs[name] = Output.checked(typed, self.command, overwrite, *suffixes)

    def add_weights_flag(self, default: str | None = None) -> None:
        """Declares `--weights`."""
        self.path(
            "weights",
            "W",
            "A run folder (RUN, RUN:latest or RUN:STEP, then perhaps :ema), a .safetensors "
            "or .pth file, or hf:OWNER/NAME." + f" By default, {default}." * bool(default),
            default,
        )

    def add_data_flags(self) -> None:
        """Declares a flag for each key of `config.data` that says how it is laid out."""
        docs = {entry.key: entry.doc.replace("`", "") for entry in settings.entries(Config())}
        for name, shown_as in _DATA_FLAGS.items():
            if shown_as == "N":
                self.number(name, docs[f"data.{name}"], least=None)
            elif shown_as:
                declare = self.path if shown_as in ("PATH", "FILE") else self.text
                declare(name, shown_as, docs[f"data.{name}"])
            else:
                self.switch(name, docs[f"data.{name}"])

    def require(self, *names: str) -> None:
        """Makes it an error to leave out one of those flags."""

        def check() -> None:
            for name in (name for name in names if not self.values[name].value):
                flag = next(shown for shown in self.shown if shown.startswith(f"--{name}="))
                raise InputError(f"{flag} is missing. {self.shown[flag]}")

        self._checks.insert(0, check)

    def exclusive(self, one: str, other: str) -> None:
        """Makes it an error to give both of those flags."""

        def check() -> None:
            if self.values[one].value and self.values[other].value:
                raise InputError(f"--{one} cannot go with --{other}. Run one, and then the other.")

        self._checks.append(check)

    def add_launch_flags(self) -> None:
        """Declares the flags of a launch by hand. Without them, a command is one process."""
        self.text("coordinator_address", "HOST:PORT", "Process 0's host, and a free port on it.")
        self.number("num_processes", "How many processes. A launcher needs no flags.", least=1)
        self.number("process_id", "Which process this is, from 0.")

    def parse(self, arguments: Sequence[str]) -> None:
        """Reads the arguments, or prints the help and exits. A mistake raises `InputError`."""
        if asked := {"-h", "--help", "--helpfull"}.intersection(arguments):
            print(self._help(full="--helpfull" in asked))
            sys.exit(0)
        own: list[str] = []
        for previous, argument in zip(["", *arguments], arguments, strict=False):
            if _is_override(previous) and _is_value_of(previous, argument):
                self.overrides[-1] += f"={argument}"
            else:
                (self.overrides if _is_override(argument) else own).append(argument)
        try:
            _, *strays = self.values(["rn50", *own])
        except flags.UnrecognizedFlagError as error:
            raise InputError(self._unknown_flag(error.flagname)) from error
        except flags.Error as error:
            raise InputError(f"{str(error).rstrip('.')}. --help lists the flags.") from error
        if self._takes_paths:
            for stray in strays:
                paths.refuse_url(stray, unless_bucket=self.command in ("data", "report"))
            self.paths = strays
        elif strays and not self._needs_config:
            raise InputError(f"Unexpected argument {strays[0]}. --help lists the flags.")
        elif strays:
            hint = f"--config={strays[0]}" if "=" not in strays[0] else f"--config.{strays[0]}"
            raise InputError(f"Unexpected argument {strays[0]}. Did you mean {hint}?")
        if self._needs_config and not self.config_name:
            raise InputError("Name a config, such as --config=demo. --help lists the others.")
        for check in self._checks:
            check()

    def launch(self) -> Launch:
        """This process's place in its job."""
        values = self.values
        if "process_id" not in values:  # Such a command is one process, even under a launcher.
            return Launch()
        launch = launchers.detect(
            values.coordinator_address, values.num_processes, values.process_id
        )
        least = values.min_processes if "min_processes" in values else None
        if least and least > launch.count:
            raise InputError(
                f"--min_processes={least} is more than this job's {launch.count}. Lower it, or "
                "start more processes."
            )
        return dataclasses.replace(launch, least=least)

    def shared_folders(self) -> list[Path]:
        """The run folder, or else the places that all of a job's processes are likely to see."""
        if self.command == "train":
            return [self.run_folder()]
        return [paths.cache_dir("jobs"), Path(os.environ.get("TMPDIR") or "/tmp")]

    def _unknown_flag(self, name: str) -> str:
        keys = [entry.key for entry in settings.entries(Config())]
        near = [f"config.{key}" for key in keys if name in (key, key.rpartition(".")[2])]
        near = near * self._takes_config or difflib.get_close_matches(name, list(self.values), n=1)
        hint = f"Did you mean --{near[0]}?" if near else "--help lists the flags."
        return f"Unknown flag --{name}. {hint}"

    def _help(self, full: bool) -> str:
        rows = dict(self.shown)
        if full and self._takes_config:
            rows |= {f"--config.{e.key}={e.value}": e.doc for e in settings.entries(Config())}
        indented = (f"  {flag}\n{textwrap.indent(doc, ' ' * 6)}" for flag, doc in rows.items())
        return "\n".join([self.usage.strip(), "", *indented])


def _is_override(argument: str) -> bool:
    return argument.startswith(("--config.", "--noconfig."))


def _is_value_of(override: str, argument: str) -> bool:
    """Whether it is the value of the `--config.KEY` before it. A boolean needs none."""
    if "=" in override or argument.startswith("--"):
        return False
    booleans = {entry.key for entry in settings.entries(Config()) if bool in entry.kinds}
    is_truth_value = argument.lower() in ("true", "t", "1", "false", "f", "0")  # As absl has them.
    return is_truth_value or override.partition(".")[2] not in booleans
