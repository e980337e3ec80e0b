"""Warnings of settings that are allowed, and that cannot do what they were set for."""

from rn50.config import Config, settings
from rn50.config.sections import VITS

_OF_BUNDLED_MODELS = (
    *("model.norm_momentum", "model.zero_init_residual", "model.weight_init"),
    *("model.norm_scale_init", "model.head_bias_init", "model.stochastic_depth"),
)
_OF_VITS = (
    *("model.norm_epsilon", "model.position_grid"),
    *("model.antialias_positions", "model.with_patch_mean"),
)
_OF_BUNDLED_OPTIMIZERS = (
    *("name", "momentum", "nesterov", "beta2", "epsilon", "weight_decay", "decay_norms"),
    "no_decay",
)
# Each key, the key that decides whether it is read, and that key's values under which it is.
_READ_ONLY_WITH = (
    ("optimizer.decay_epochs", "optimizer.schedule", ("step",)),
    ("optimizer.decay_every_epochs", "optimizer.schedule", ("exponential",)),
    ("optimizer.decay_factor", "optimizer.schedule", ("step", "exponential")),
    ("optimizer.power", "optimizer.schedule", ("polynomial",)),
    ("optimizer.beta2", "optimizer.name", ("adamw", "lamb", "rmsprop")),
    ("optimizer.epsilon", "optimizer.name", ("adamw", "lamb", "rmsprop")),
    *((key, "model.module", (None,)) for key in _OF_BUNDLED_MODELS),
    *((f"optimizer.{key}", "optimizer.transform", (None,)) for key in _OF_BUNDLED_OPTIMIZERS),
    *((key, "model.name", VITS) for key in _OF_VITS),
    ("optimizer.learning_rate", "optimizer.absolute_learning_rate", (None,)),
)
# Each key, and the one without which it is not read.
_NEEDS = (
    ("teacher", "objective"),
    ("augment.translate_padding", "augment.translate"),
    ("augment.rand_magnitude", "augment.rand_operations"),
    ("augment.rand_deviation", "augment.rand_operations"),
    ("early_stopping_patience", "eval_every_epochs"),
)
_RATE_FOR_SGD = 0.05  # For 256 images. AdamW's are some 50 times lower.


def warnings(config: Config, has_head: bool) -> list[str]:
    """One for each such setting. `has_head` is whether the model has a layer called `head`."""
    values, defaults = settings.to_dict(config), settings.to_dict(Config())
    found = [
        f"{key}={values[key]} has no effect with {decider}={values[decider]}."
        for key, decider, choices in _READ_ONLY_WITH
        if values[key] != defaults[key] and values[decider] not in choices
    ]
    found += [
        f"{key}={values[key]} has no effect with {needed}={values[needed]}."
        for key, needed in _NEEDS
        if values[key] != defaults[key] and not values[needed]
    ]
    optimizer = config.optimizer
    if optimizer.head_rate_factor != 1 and not has_head:
        found.append(
            f"optimizer.head_rate_factor={optimizer.head_rate_factor} has no effect, since the "
            "model has no layer called head."
        )
    key = "learning_rate" if optimizer.absolute_learning_rate is None else "absolute_learning_rate"
    if optimizer.name == "adamw" and getattr(optimizer, key) >= _RATE_FOR_SGD:
        found.append(
            f"optimizer.{key}={getattr(optimizer, key)} suits SGD, and is far too high for "
            "adamw. Try 0.001."
        )
    return found
