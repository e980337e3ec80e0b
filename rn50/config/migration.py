"""The settings that a run, a checkpoint or an export has stored, whichever release wrote them."""

from collections.abc import Mapping
from typing import Any

from rn50.config import Config, redaction, settings

# What rn50 did before it had each of these keys. Any other absent key had its default.
BEFORE_THE_KEY = {
    "data.transparency": "drop",
    "data.pixel_range": "full",
    "data.whole_above_aspect": None,
    "optimizer.max_warmup_fraction": 1.0,
    "optimizer.decay_embeddings": True,
    "optimizer.vit_rate_factors": [1.0, 1.0],
    "teacher_classes": "any",
    "calibrate": False,
}
_REMOVED = ("data.legacy_scan",)


def completed(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Every key with the value that it had, as `settings.to_dict` would give it today."""
    entries = {entry.key: entry for entry in settings.entries(Config())}
    own = {
        key: settings.recorded(entries[key], value)
        if key in entries
        else redaction.hidden(key, value)
        for key, value in stored.items()
        if key not in _REMOVED
    }
    return settings.to_dict(Config()) | BEFORE_THE_KEY | own
