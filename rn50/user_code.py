"""Turns a mistake in a user's function into a message that names its key and its line."""

import contextlib
import functools
import inspect
import sys
import traceback
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from rn50.errors import InputError

_LIBRARIES = {"chex", "flax", "jax", "jaxlib", "numpy", "optax", "rn50", *sys.stdlib_module_names}


@contextlib.contextmanager
def error_context(key: str, function: object, remedy: str = "Fix it.") -> Iterator[None]:
    """Raises `InputError` for any exception in the block, if that setting has a `function`."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # It is the user's own program, and can fail in any way.
        if not function:
            raise
        lines = [
            f" at {frame.f_code.co_filename}, line {line},"
            for frame, line in traceback.walk_tb(error.__traceback__)
            if str(frame.f_globals.get("__name__")).partition(".")[0] not in _LIBRARIES
        ]
        place = f" fails{lines[-1]}" if lines else f"{defined_at(function)} fails"
        first_line = str(error).strip().partition("\n")[0].rstrip(".")[:300]
        cause = f"{type(error).__name__}: {first_line}"
        raise InputError(f"{key}{place} with {cause}. {remedy}") from error


def require_shape(
    key: str, function: object, result: Any, shape: tuple[int, ...], what: str
) -> jax.Array:
    """A function's result as float32. Raises `InputError` unless it is an array of that shape."""
    if (found := getattr(result, "shape", None)) != shape:
        given = type(result).__name__ if found is None else f"the shape {found}"
        raise InputError(
            f"{key}{defined_at(function)} must return {what}, in the shape {shape}, "
            f"and gave {given}."
        )
    return jnp.asarray(result, jnp.float32)


def defined_at(function: Any) -> str:
    """Where a function, or an object's `__call__`, is defined: " (FILE, line N)", or nothing."""
    if isinstance(function, functools.partial):
        return defined_at(function.func)
    called = function if inspect.isroutine(function) else getattr(function, "__call__", None)  # noqa: B004
    code = getattr(called and inspect.unwrap(called), "__code__", None)
    return f" ({code.co_filename}, line {code.co_firstlineno})" if code else ""
