"""Records a JAX profile of a few steps, for TensorBoard or Perfetto."""

import logging
from pathlib import Path
from typing import Any

import jax

from rn50.config import ProfileConfig

_log = logging.getLogger(__name__)


class ProfileWindow:
    def __init__(self, config: ProfileConfig, folder: Path, last_step: int) -> None:
        self._first = config.after_step
        self._last = min((config.after_step or 0) + config.steps, last_step)
        self._folder = folder
        self._recording = False

    def after(self, step: int, state: Any) -> None:
        if step == self._first and step < self._last:
            jax.block_until_ready(state)
            jax.profiler.start_trace(self._folder)
            self._recording = True
        elif step == self._last and self._recording:
            jax.block_until_ready(state)
            jax.profiler.stop_trace()
            _log.info(f"Wrote a profile of the steps up to {step} in {self._folder}.")
