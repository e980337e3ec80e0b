"""Settings that are each fine, and cannot work together."""

from typing import TYPE_CHECKING

from rn50.errors import InputError

if TYPE_CHECKING:
    from rn50.config import Config


def require_whole_groups(config: "Config") -> None:
    batch, group, limit = config.batch_size, config.group_size, config.device_batch_limit
    if batch < group:
        raise InputError(
            f"batch_size={batch} is less than group_size={group}. "
            f"Use batch_size={group}, or group_size={batch}."
        )
    if batch % group:
        below = batch - batch % group
        raise InputError(
            f"batch_size={batch} is not a multiple of group_size={group}. "
            f"Use {below} or {below + group}."
        )
    if limit is not None and limit < group:
        raise InputError(
            f"device_batch_limit={limit} is less than group_size={group}, "
            f"and a group is never split. Raise the limit to {group}, or lower group_size."
        )


def require_compatible(config: "Config") -> None:
    sync, model, augment = config.sync, config.model, config.augment
    local = sync.rule != "bsp" and f"sync.rule={sync.rule}"
    own = model.module and "model.module"
    mixes = (augment.mixup_alpha or augment.cutmix_alpha) and "Mixup or CutMix"
    lars = config.optimizer.name == "lars" and "optimizer.name=lars"
    small_epoch = (config.epoch_images or config.batch_size) < config.batch_size
    conflicts = (
        (local, sync.precision != "float32" and "sync.precision", "it sends no gradients"),
        (local, sync.batch_norm and "sync.batch_norm", "its devices hold different weights"),
        (local, config.ema.decay and "ema.decay", "its consensus is already an average"),
        (own, sync.batch_norm and "sync.batch_norm", "rn50 cannot reach its norms"),
        (own, model.blur_pool and "model.blur_pool", "rn50 cannot reach its convolutions"),
        (own, model.blur_max_pool and "model.blur_max_pool", "rn50 cannot reach its pooling"),
        (
            model.name == "inception_resnet_v2" and f"model.name={model.name}",
            model.blur_max_pool and "model.blur_max_pool",
            "only the ResNets have it",
        ),
        (
            config.loss and "loss",
            config.criterion != "cross_entropy" and f"criterion={config.criterion}",
            "each of them is the training loss",
        ),
        (mixes, config.group_size == 1 and "group_size=1", "images pair within a group"),
        (lars, config.optimizer.decay_norms and "optimizer.decay_norms", "it decays kernels only"),
        (
            small_epoch and f"epoch_images={config.epoch_images}",
            f"batch_size={config.batch_size}",
            "an epoch needs a step",
        ),
        (
            config.data.repeats > config.batch_size and f"data.repeats={config.data.repeats}",
            f"batch_size={config.batch_size}",
            "the repeats share a batch",
        ),
    )
    for one, other, reason in conflicts:
        if one and other:
            raise InputError(f"{one} cannot go with {other}: {reason}. Change one of them.")
