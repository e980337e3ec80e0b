"""Dynamic loss scaling, without which small gradients would vanish in float16."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

_FIRST, _LEAST, _GREATEST = 2.0**15, 1.0, 2.0**24
_STEPS_TO_DOUBLE = 2000


class LossScale(NamedTuple):
    """Every state has one, so that a run may change its precision. Only float16 uses it."""

    factor: jax.Array
    steady_steps: jax.Array  # Since the factor last changed.

    @classmethod
    def initial(cls) -> Self:
        return cls(jnp.float32(_FIRST), jnp.int32(0))

    @property
    def is_least(self) -> jax.Array:
        return self.factor <= _LEAST

    def after(self, overflowed: jax.Array) -> "LossScale":
        doubles = self.steady_steps + 1 >= _STEPS_TO_DOUBLE
        factor = self.factor * jnp.where(overflowed, 0.5, jnp.where(doubles, 2.0, 1.0))
        steady_steps = jnp.where(overflowed | doubles, 0, self.steady_steps + 1)
        return LossScale(jnp.clip(factor, _LEAST, _GREATEST), steady_steps)
