import jax
import pytest

from rn50.config import ProfileConfig
from rn50.loop.monitoring import ProfileWindow
from rn50.store import Store


@pytest.mark.parametrize(
    ("after_step", "steps", "expected"),
    [
        (None, range(1, 21), []),
        (2, range(1, 21), [2, 7]),
        (2, range(11, 21), [11, 16]),  # Resumed.
        (2, range(1, 5), [2, 4]),  # Stopped.
        (18, range(1, 21), [18, 20]),
    ],
)
def test_when_the_profile_starts_and_stops(monkeypatch, tmp_path, after_step, steps, expected):
    window, calls = ProfileWindow(ProfileConfig(after_step=after_step), Store(tmp_path), 20), []
    for name in ("start_trace", "stop_trace"):
        monkeypatch.setattr(jax.profiler, name, lambda *_: calls.append(step))
    for step in steps:
        window.after(step, None)
    window.close()
    assert calls == expected
