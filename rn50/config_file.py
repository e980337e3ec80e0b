"""Loads a config file and applies `--config.KEY=VALUE`, with a plain message for each mistake."""

import ast
import contextlib
import dataclasses
import errno
import runpy
import traceback
import typing
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from absl import flags

from rn50 import files, paths, store
from rn50.config import Config, local_imports, settings
from rn50.errors import InputError
from rn50.run_folder.saved import SavedRun
from rn50.store import Store, with_retries

_PARSERS: dict[type, flags.ArgumentParser[typing.Any]] = {
    bool: flags.BooleanParser(),
    int: flags.IntegerParser(),
    float: flags.FloatParser(),
    str: flags.ArgumentParser(),
}
_OF_READS = (errno.ESTALE, errno.EIO)  # A failed read names no file.
_PATH_KEYS = ("data.path", "data.validation_path", "data.validation_labels", "init_from", "teacher")


def find(name: str) -> Path:
    """The config file that a path or a bundled name means. A file wins over a name."""
    path, bundled = Path(name).expanduser(), paths.bundled_configs()
    if path.is_file():
        return path
    if name in bundled:
        return bundled[name]
    raise InputError(
        f"There is no config file {path.absolute()}. "
        f"Give a file's path, or one of the bundled names: {', '.join(bundled)}."
    )


def load(
    name: str | None, overrides: Sequence[str] = (), values: Mapping[str, object] | None = None
) -> Config:
    """The validated config of that file or bundled name.

    It is changed by the `--config.KEY` arguments in `overrides`, and to the `values` by dotted key.
    """
    config = _read(name)
    for override in overrides:
        _apply(config, override)
    return changed(config, values or {})


def changed(config: Config, values: Mapping[str, object]) -> Config:
    """Sets those values by dotted key in the config itself, validates it, and returns it."""
    for key, value in values.items():
        settings.assign(config, settings.entry_at(config, key).key, value)
    _check(config)
    return config


def load_what_works(name: str | None, overrides: Sequence[str], errors: list[InputError]) -> Config:
    """As `load`, but a mistake is added to `errors`, and its setting is left out."""

    @contextlib.contextmanager
    def noting() -> Iterator[None]:
        try:
            yield
        except InputError as error:
            errors.append(error)

    config = Config()
    with noting():
        config = _read(name)
    for override in overrides:
        with noting():
            _apply(config, override)
    try:
        _check(config)
    except InputError as error:
        errors.append(error)
        return _sound_part(config)
    return config


def _sound_part(config: Config) -> Config:
    """Values may clash, so it takes them one at a time, and keeps those that still validate."""
    sound = Config()
    with contextlib.suppress(InputError):
        for entry in settings.entries(config):
            with contextlib.suppress(InputError):
                settings.assign(trial := settings.copied(sound), entry.key, entry.value)
                _check(trial)
                sound = trial
    return sound


def _check(config: Config) -> None:
    config.validate()
    for entry in settings.entries(config):
        if entry.key in _PATH_KEYS:
            paths.refuse_url(entry.value or "", f"{entry.key}=", unless_bucket=True)


def _read(name: str | None) -> Config:
    if not name:
        return Config()
    with store.naming_errors(InputError, name):
        path = with_retries(find, name)
        return _recorded(path) if path.suffix == ".json" else with_retries(_run, path)


def _recorded(path: Path) -> Config:
    """The settings of a run's `config.json`, less those that were only for one start."""
    values = SavedRun.read(Store(path.parent)).settings if path.name == files.CONFIG else {}
    if not values:
        raise InputError(f"{path} is not a run's {files.CONFIG}. Give that, or a Python file.")
    config = Config()
    for entry in settings.entries(config):
        if entry.is_code and values.get(entry.key):
            raise InputError(
                f"{path} has only the name of {entry.key}, {values[entry.key]}, and not its code. "
                "Give the config file that defines it."
            )
    config.extra = {
        k.removeprefix("extra."): v for k, v in values.items() if k.startswith("extra.")
    }
    settings.update(config, values | {"stop_at_step": None, "allow_changes": False})
    return config


def _run(path: Path) -> Config:
    is_bundled = path in paths.bundled_configs().values()
    try:
        with contextlib.nullcontext() if is_bundled else local_imports.running(path):
            get_config = runpy.run_path(str(path)).get("get_config")
            config = get_config() if get_config else None
    except Exception as error:  # It is the user's own program, and can fail in any way.
        is_of_a_file = isinstance(error, OSError) and (error.filename or error.errno in _OF_READS)
        if is_of_a_file and store.is_transient(error):  # A socket's errors are the config's own.
            raise
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(path)]
        line = getattr(error, "lineno", None) or (lines[-1] if lines else 1)
        problem = (
            str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
        )
        raise InputError(f"{path}, line {line}: {problem}") from error
    if not isinstance(config, Config):
        raise InputError(
            f"{path} must define get_config(), which returns an rn50.config.Config. "
            f"{paths.bundled_configs()['demo']} is an example."
        )
    return config


def _apply(config: Config, override: str) -> None:
    """It changes the config in place, which the file's own functions may hold on to."""
    key, has_text, text = override.partition(".")[2].partition("=")
    entry = settings.entry_at(config, key)
    if entry.optional and text == "None":
        return settings.assign(config, key, None)
    is_negated, readings = override.lstrip("-").startswith("no"), []
    for kind in () if entry.is_code or entry.type == settings.Extra else entry.kinds:
        with contextlib.suppress(ValueError, SyntaxError):
            if has_text and not is_negated:
                readings.append(dataclasses.replace(entry, value=_parsed(text, kind)))
            elif kind is bool and not has_text:  # --config.KEY, or --noconfig.KEY.
                readings.append(dataclasses.replace(entry, value=not is_negated))
    if not readings:
        raise InputError(f"{override}: {key} must be {entry.expectation}.")
    settings.assign(config, key, max(readings, key=lambda read: read.is_well_typed).value)


def _parsed(text: str, kind: type) -> object:
    """A flag's text as a value of that type. A tuple of one item needs no brackets or quotes."""
    if kind in _PARSERS:
        return _PARSERS[kind].parse(text)
    try:
        value = ast.literal_eval(text)
    except (ValueError, SyntaxError):
        if "," in text:
            raise
        value = text
    return tuple(value) if isinstance(value, tuple | list) else (value,)
