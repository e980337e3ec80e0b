"""The machinery behind `rn50.config`: declaring a setting, listing them all, checking values."""

import copy
import dataclasses
import difflib
import functools
import inspect
import math
import numbers
import operator
import re
import types
import typing
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

from rn50 import seams
from rn50.config import redaction
from rn50.errors import InputError

_T = TypeVar("_T")
_FROZEN = "_frozen"

Function = Callable[..., Any]
Extra = dict[str, Any]  # Each item is a setting of its own.

_FUNCTIONS = (
    *(Function, seams.Augmentation, seams.AugmentationOfExamples, seams.TestTimeAugmentation),
    *(seams.Initializer, seams.Loss, seams.Objective, seams.Transform),
)
_METRICS, _LOGGERS = dict[str, seams.Metric], list[seams.Logger]
_TYPE_NAMES: dict[Any, str] = {
    int: "a whole number",
    float: "a number",
    bool: "True or False",
    str: "a string",
    tuple[float, float, float]: "three numbers, such as (0.5, 0.5, 0.5)",
    tuple[float, ...]: "some numbers, such as (30, 60)",
    tuple[int, ...]: "some whole numbers, such as (128, 160)",
    tuple[str, ...]: "some strings",
    Extra: "a dict by names of letters, digits and _",
    **dict.fromkeys(_FUNCTIONS, "a function or a class, and set in a config file"),
    _METRICS: "a dict of functions by such names as `top_3`, and set in a config file",
    _LOGGERS: "a list of functions, and set in a config file",
}
_CODE = (*_FUNCTIONS, _METRICS, _LOGGERS)
# What an item of `Extra` may become: the first of these that it already is.
_EXTRA_TYPES = (
    *(bool, int | float, str, tuple[int, ...] | tuple[float, ...], tuple[str, ...], Function),
    int | float | bool | str | None,
)


class Constraint(NamedTuple):
    """What a value must be, in words and as a test."""

    wording: str
    holds: Callable[[Any], bool]


ANYTHING = Constraint("", lambda _: True)
POSITIVE = Constraint("above 0", lambda value: value > 0)
NOT_NEGATIVE = Constraint("0 or more", lambda value: value >= 0)
BELOW_ONE = Constraint("at least 0 and below 1", lambda value: 0 <= value < 1)
UP_TO_ONE = Constraint("above 0 and at most 1", lambda value: 0 < value <= 1)
FRACTION = Constraint("from 0 to 1", lambda value: 0 <= value <= 1)
SEED = Constraint("from 0 to 4294967295", lambda value: 0 <= value < 2**32)
EACH_POSITIVE = Constraint("each above 0", lambda values: all(value > 0 for value in values))


def one_of(*choices: str) -> Constraint:
    """The constraint that a value is one of those strings."""
    return Constraint(f"one of {', '.join(choices)}", lambda value: value in choices)


def setting(
    default: _T, doc: str, constraint: Constraint = ANYTHING, *, may_change: bool = False
) -> _T:
    """Declares a field. One that `may_change` can differ on resume: it is no part of the recipe."""
    metadata = {"doc": doc, "constraint": constraint, "may_change": may_change}
    if isinstance(default, dict | list):
        return dataclasses.field(default_factory=lambda: copy.copy(default), metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


class Section:
    """The base of the config's dataclasses. Setting a key that does not exist is an error."""

    def __setattr__(self, name: str, value: object) -> None:
        if _FROZEN in vars(self):
            raise dataclasses.FrozenInstanceError(f"{name} cannot change once a run has started.")
        if name not in self.__dataclass_fields__:  # type: ignore[attr-defined]
            raise InputError(unknown_key(name, [entry.key for entry in entries(self)]))
        super().__setattr__(name, value)


@dataclasses.dataclass(frozen=True)
class Entry:
    """One setting of a config, under its dotted key."""

    key: str
    value: Any
    type: Any
    doc: str = ""
    constraint: Constraint = ANYTHING
    may_change: bool = False

    @property
    def optional(self) -> bool:
        """Whether the value may be None."""
        return types.NoneType in _alternatives(self.type)

    @property
    def kinds(self) -> list[Any]:
        """The types that the value may have when it is not None."""
        return [kind for kind in _alternatives(self.type) if kind is not types.NoneType]

    @property
    def is_code(self) -> bool:
        """Whether it takes functions, which a flag cannot give and a run records only by name."""
        return self.kinds[0] in _CODE

    @property
    def is_well_typed(self) -> bool:
        """Whether the value has one of its types."""
        return any(_has_type(self.value, kind) for kind in _alternatives(self.type))

    @property
    def expectation(self) -> str:
        """What the value must be, to end a sentence with."""
        if str in self.kinds and self.constraint.wording:
            return self.constraint.wording
        kind = " or ".join(dict.fromkeys(_TYPE_NAMES[kind] for kind in self.kinds))
        return f"{kind}, {self.constraint.wording}" if self.constraint.wording else kind

    def check(self) -> None:
        """Raises `InputError` if the value has the wrong type, or breaks its constraint."""
        if not all(kind in _TYPE_NAMES for kind in self.kinds):
            raise InputError(
                f"{self.key} has the type {self.type}, which a run cannot record. Declare it as "
                "int, float, bool, str, or a tuple such as tuple[float, ...]."
            )
        if not (self.is_well_typed and (self.value is None or self.constraint.holds(self.value))):
            raise InputError(f"{self.key}={self.value!r} must be {self.expectation}.")


def entries(section: Any, prefix: str = "") -> Iterator[Entry]:
    """Every setting in a config or one of its sections, in the order of declaration."""
    for field, kind in _declarations(section.__class__):
        key, value = prefix + field.name, getattr(section, field.name)
        if not dataclasses.is_dataclass(kind):
            yield Entry(key, value, kind, **field.metadata)
            if kind == Extra and isinstance(value, dict):
                yield from (_extra_entry(f"{key}.{name}", own) for name, own in value.items())
        elif isinstance(value, typing.cast(type, kind)):
            yield from entries(value, f"{key}.")
        else:
            raise InputError(f"{key} is a section, and cannot be {value!r}. Set {key}.KEY instead.")


def entry_at(section: Any, key: str) -> Entry:
    """The setting with that dotted key. Raises `InputError`, with any near keys, if none has it."""
    known = {entry.key: entry for entry in entries(section)}
    if key not in known:
        raise InputError(unknown_key(key, known))
    return known[key]


def own_code(section: Any) -> list[Entry]:
    """The settings that hold functions of the user's."""
    return [entry for entry in entries(section) if entry.is_code and entry.value]


def runs_own_code(config: Any) -> bool:
    """Whether a step runs any function of the user's."""
    return any(entry.key != "loggers" for entry in own_code(config))


def names_in(text: str | None) -> list[str]:
    """The names in a setting that lists them with commas or spaces between."""
    return (text or "").replace(",", " ").split()


def to_dict(section: Any) -> dict[str, Any]:
    """A config's values by dotted key, as JSON would return them. A function is its name.

    It is for the record, so it holds no secret of the user's.
    """
    return {e.key: recorded(e, _plain(e.value)) for e in entries(section) if e.type != Extra}


def recorded(entry: Entry, value: Any) -> Any:
    """What a run records of that setting's plain value. A logger's arguments may be any secret."""
    if entry.type == _LOGGERS:
        return [name.partition("(")[0] for name in value]
    is_ours = entry.doc and not entry.is_code
    return value if is_ours else redaction.hidden(entry.key, value)


def assign(section: Any, key: str, value: object) -> None:
    """Sets the value at a dotted key."""
    *parents, name = key.split(".")
    parent = functools.reduce(getattr, parents, section)
    (operator.setitem if isinstance(parent, dict) else setattr)(parent, name, value)


def update(section: Any, stored: dict[str, Any]) -> None:
    """Sets a config's values from what `to_dict` gave. Functions stay as they are."""
    for entry in entries(section):
        if entry.key in stored and not entry.is_code:
            value = stored[entry.key]
            assign(section, entry.key, tuple(value) if isinstance(value, list) else value)


def copied(section: _T, values: Mapping[str, object] = {}) -> _T:
    """A copy that is not frozen, with those values by dotted key. It shares the functions."""
    duplicate = copy.copy(section)
    vars(duplicate).pop(_FROZEN, None)
    for name, value in vars(duplicate).items():
        if isinstance(value, Section):
            setattr(duplicate, name, copied(value))
        elif isinstance(value, dict | list):
            setattr(duplicate, name, value.copy())
    for key, value in values.items():
        assign(duplicate, key, value)
    return duplicate


def freeze(section: Section) -> None:
    """Makes any later assignment to the config, or to one of its sections, an error."""
    for value in vars(section).values():
        if isinstance(value, Section):
            freeze(value)
    vars(section)[_FROZEN] = True


def name_of(function: object) -> str:
    """What a run records in place of a function."""
    return str(_plain(function))


def is_plain(value: object) -> bool:
    """Whether a flag can give the value: it is None, a number, a string or a tuple of numbers."""
    if isinstance(value, tuple):
        return bool(value) and all(type(part) in (int, float) for part in value)
    return value is None or type(value) in (bool, int, float, str)


def unknown_key(key: str, known: Iterable[str]) -> str:
    """The message for an unknown key. It suggests near ones, also from other sections."""
    known = list(known)
    leaves = {name: name.rpartition(".")[2] for name in known}
    leaf = key.rpartition(".")[2]
    nearest = (
        [name for name in known if name.startswith(f"{key}.") or leaves[name] == leaf]
        or difflib.get_close_matches(key, known, n=1, cutoff=0.75)
        or [name for name in known if difflib.get_close_matches(leaf, [leaves[name]], cutoff=0.7)]
        or [name for name in known if leaf in (_initials(leaves[name]), *leaves[name].split("_"))]
    )
    hint = f"Did you mean {' or '.join(nearest)}?" if nearest else "--helpfull lists the keys."
    return f"Unknown config key {key}. {hint}"


def is_name(name: object) -> bool:
    """Whether it can name a user's own setting or metric, in a flag and in any tracker."""
    return isinstance(name, str) and bool(re.fullmatch(r"[\w/-]+", name))


def _extra_entry(key: str, value: object) -> Entry:
    choices = [Entry(key, value, kind) for kind in _EXTRA_TYPES]
    return next((entry for entry in choices if entry.is_well_typed), choices[-1])


@functools.cache
def _declarations(section: type) -> list[tuple[dataclasses.Field[Any], Any]]:
    """Each field as it was first declared, with its type. A subclass may give it a new default."""
    declared: dict[str, tuple[dataclasses.Field[Any], Any]] = {}
    for base in reversed(section.__mro__):
        fields = dataclasses.fields(base) if "__dataclass_fields__" in vars(base) else ()
        annotated = inspect.get_annotations(base) if fields else {}
        if ignored := [name for name in declared if name in vars(base) and name not in annotated]:
            raise InputError(
                f"{base.__name__}.{ignored[0]} would have no effect. Give it a type, and put "
                "@dataclass(kw_only=True) above the class."
            )
        for field in fields:
            declared.setdefault(field.name, (field, _declared_type(base, field)))
    return list(declared.values())


def _declared_type(owner: type, field: dataclasses.Field[Any]) -> Any:
    if not isinstance(field.type, str):
        return field.type
    try:  # `from __future__ import annotations` leaves text. A method has the file's names.
        return eval(field.type, vars(owner)["__init__"].__globals__)
    except NameError:
        return field.type


def _alternatives(kind: Any) -> tuple[Any, ...]:
    is_union = typing.get_origin(kind) in (types.UnionType, typing.Union)
    return typing.get_args(kind) if is_union else (kind,)


def _plain(value: Any) -> Any:
    if isinstance(value, functools.partial):
        named = (f"{key}={_plain(argument)}" for key, argument in value.keywords.items())
        arguments = ", ".join([*map(str, map(_plain, value.args)), *named])
        return re.sub(r" at 0x\w+", "", f"{_plain(value.func)}({arguments})")
    if callable(value):
        return getattr(value, "__qualname__", type(value).__qualname__)
    if isinstance(value, tuple | list):
        return list(map(_plain, value))
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items()}
    is_numpy_number = getattr(value, "shape", None) == ()  # JSON has no such type.
    return value.item() if is_numpy_number else value


def _initials(name: str) -> str:
    return "".join(word[0] for word in name.split("_"))


def _has_type(value: object, expected: Any) -> bool:
    if typing.get_origin(expected) is tuple:
        kind, *_, last = parts = typing.get_args(expected)
        if not isinstance(value, tuple | list) or (last is not ... and len(value) != len(parts)):
            return False
        return all(_has_type(part, kind) for part in value)
    if typing.get_origin(expected) is dict:
        if not isinstance(value, dict) or not all(is_name(name) for name in value):
            return False
        return expected == Extra or all(map(callable, value.values()))
    if typing.get_origin(expected) is list:
        return isinstance(value, tuple | list) and all(map(callable, value))
    if expected in _FUNCTIONS:
        return callable(value)
    if isinstance(value, bool):
        return expected is bool
    if expected is float:
        return isinstance(value, numbers.Real) and math.isfinite(value)
    return isinstance(value, expected)
