"""`Config`: its top-level settings, and the checks of settings that must agree with each other."""

from dataclasses import dataclass, field

from rn50 import seams
from rn50.config import row_keys, settings
from rn50.config.sections import (
    FAMILIES,
    WITH_LAYER_NORMS,
    AugmentConfig,
    CheckpointConfig,
    DataConfig,
    EmaConfig,
    ModelConfig,
    NetworkConfig,
    OptimizerConfig,
    ProfileConfig,
    SyncConfig,
)
from rn50.config.settings import (
    BELOW_ONE,
    NOT_NEGATIVE,
    POSITIVE,
    SEED,
    UP_TO_ONE,
    Constraint,
    Extra,
    Section,
    one_of,
    setting,
)
from rn50.errors import InputError

_BOTH_LOSSES = "each of them is the training loss"
_ONLY_A_HEAD = "it fits a bundled model's head by logistic regression"
_ONLY_RESNETS = "only the ResNets have it"


@dataclass(kw_only=True)
class Config(Section):
    """Every setting of a run. `docs/configuration.md` lists the keys, defaults and values."""

    platform: str = setting(
        "auto",
        "`gpu` never falls back to the CPU. `cpu` makes `devices` virtual devices.",
        one_of("auto", "gpu", "cpu"),
        may_change=True,
    )
    devices: int | None = setting(
        None, "Devices on each host. All visible ones if unset.", POSITIVE, may_change=True
    )
    precision: str = setting(
        "auto",
        "Type of the activations. `auto` is bfloat16, float16 before Ampere, or float32 on CPU.",
        one_of("auto", "bfloat16", "float16", "float32"),
        may_change=True,
    )
    batch_size: int = setting(1024, "Images in one update, over all devices.", POSITIVE)
    group_size: int = setting(32, "Images that share batch-norm statistics.", POSITIVE)
    device_batch_limit: int | None = setting(
        256,
        "The largest microbatch on a device. A step with more uses gradient accumulation.",
        POSITIVE,
        may_change=True,
    )
    epochs: float = setting(90.0, "Length of the schedule, in epochs.", POSITIVE)
    steps: int | None = setting(
        None, "Length of the schedule in steps, in place of `epochs`.", POSITIVE
    )
    epoch_images: int | None = setting(
        None, "Images that count as an epoch. The training split's, if unset.", POSITIVE
    )
    target_top1: float | None = setting(
        None, "Finish once an evaluation reaches this, such as 0.759.", UP_TO_ONE, may_change=True
    )
    best_metric: str = setting(
        "top1",
        "The value in an evaluation's row that picks the best checkpoint. Higher is better, "
        "unless its name ends in `loss`. With `data.multi_label`, `top1` means "
        "`mean_average_precision`.",
    )
    early_stopping_patience: int | None = setting(
        None,
        "Finish after this many evaluations with no better `best_metric`.",
        POSITIVE,
        may_change=True,
    )
    stop_at_step: int | None = setting(
        None, "Save and stop here, without changing the schedule.", POSITIVE, may_change=True
    )
    eval_every_epochs: float = setting(
        1.0,
        "Epochs between evaluations. At 0, only the end has one.",
        NOT_NEGATIVE,
        may_change=True,
    )
    log_every: int = setting(
        100, "Steps between training rows of `metrics.jsonl`.", POSITIVE, may_change=True
    )
    label_smoothing: float = setting(
        0.1, "Fraction of each training target that is spread over all classes.", BELOW_ONE
    )
    target_threshold: float | None = setting(
        None, "Training targets above this become 1, and the others 0.", BELOW_ONE
    )
    class_weights: tuple[float, ...] | str | None = setting(
        None,
        "Weighs each image's loss by its class. They are scaled so that the mean image has 1.",
        Constraint(
            "balanced, or a number for each class, 0 or more",
            lambda v: v == "balanced" if isinstance(v, str) else any(v) and min(v) >= 0,
        ),
    )
    criterion: str = setting(
        "cross_entropy",
        "The training loss. `binary_cross_entropy` is summed over the classes, and timm's is "
        "their mean. With `data.multi_label`, `cross_entropy` means the first.",
        one_of("cross_entropy", "binary_cross_entropy", "mean_binary_cross_entropy"),
    )
    loss: seams.Loss | None = setting(
        None, "Your own training loss: from logits and targets to a number for each image."
    )
    objective: seams.Objective | None = setting(
        None, "Your own training loss, from `(forward, batch, context)`. It calls the model."
    )
    teacher: str | None = setting(
        None,
        "Weights that `objective` can call as `context.teacher`, in any form of `init_from`.",
        may_change=True,  # They may move. Their checksum is compared instead.
    )
    teacher_classes: str = setting(
        "matched",
        "A `matched` teacher must know the data's classes by name. With `any`, one that does not "
        "gives its own logits in its own order.",
        one_of("matched", "any"),
    )
    metrics: dict[str, seams.Metric] = setting(
        {}, "Your own metrics: from logits and labels to a value for each image.", may_change=True
    )
    loggers: list[seams.Logger] = setting(
        [], "Each is called with every row of `metrics.jsonl`.", may_change=True
    )
    extra: Extra = setting({}, "Your own settings, which flags can change and the run records.")
    init_from: str | None = setting(
        None, "Weights to start from: a run folder, a safetensors file, or `hf:OWNER/NAME`."
    )
    probe: bool = setting(
        False,
        "Fit only a linear head, on features that `init_from` gives once for each image. The run "
        "is then one step, with no augmentation, optimizer or schedule.",
    )
    calibrate: bool = setting(
        False,
        "When a run from `init_from` finishes, fit a temperature to its best weights on the "
        "validation images. Those weights then apply it.",
        may_change=True,
    )
    seed: int = setting(0, "Decides the first weights, and every random choice.", SEED)
    allow_changes: bool | str | tuple[str, ...] = setting(
        False,
        "Resume even though these keys have changed, or any at all. `data.path` covers the images.",
        Constraint("True, False, or keys with commas between", lambda _: True),
        may_change=True,
    )
    stall_timeout: float = setting(
        300.0, "Seconds without progress after which the job ends.", POSITIVE, may_change=True
    )
    compile_timeout: float = setting(
        1800.0,
        "Seconds that compiling may take, with the step after it.",
        POSITIVE,
        may_change=True,
    )
    compile_ahead: bool = setting(
        True, "Compile later sizes and the evaluation while training goes on.", may_change=True
    )

    data: DataConfig = field(default_factory=DataConfig)
    augment: AugmentConfig = field(default_factory=AugmentConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    ema: EmaConfig = field(default_factory=EmaConfig)
    sync: SyncConfig = field(default_factory=SyncConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    network: NetworkConfig = field(default_factory=NetworkConfig)
    profile: ProfileConfig = field(default_factory=ProfileConfig)

    def validate(self) -> None:
        """Raises `InputError` for the first value that cannot work."""
        for entry in settings.entries(self):
            entry.check()
        row_keys.require_unused("metrics", self.metrics)
        known = [*row_keys.SCORES, *[row_keys.MEAN_AP] * self.data.multi_label, *self.metrics]
        if self.best_metric not in known:
            raise InputError(f"best_metric={self.best_metric} must be one of {', '.join(known)}.")
        _require_whole_groups(self)
        _require_compatible(self)

    @property
    def rate_factors(self) -> tuple[float, float]:
        """What multiplies this model's learning rate, and then its head's."""
        is_like_a_vit = self.model.family in WITH_LAYER_NORMS
        whole, head = self.optimizer.vit_rate_factors if is_like_a_vit else (1, 1)
        return whole, head * self.optimizer.head_rate_factor

    def allows_change_of(self, key: str) -> bool:
        """Whether `allow_changes` covers that key."""
        return self.allow_changes is True or key in self.named_changes

    @property
    def named_changes(self) -> list[str]:
        """The keys that `allow_changes` lists by name."""
        allowed = self.allow_changes
        if isinstance(allowed, bool):
            return []
        return settings.names_in(allowed) if isinstance(allowed, str) else list(allowed)


def _require_whole_groups(config: Config) -> None:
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


def _require_compatible(config: Config) -> None:
    sync, model, augment = config.sync, config.model, config.augment
    local = sync.rule != "bsp" and f"sync.rule={sync.rule}"
    own = model.module and "model.module"
    mixes = (augment.mixup_alpha or augment.cutmix_alpha) and "Mixup or CutMix"
    lars = config.optimizer.name == "lars" and "optimizer.name=lars"
    name, family = f"model.name={model.name}", FAMILIES[model.name]
    other_family, inception = family != "resnet" and name, family == "inception" and name
    layer_norms = family in WITH_LAYER_NORMS and name
    criterion = config.criterion != "cross_entropy" and f"criterion={config.criterion}"
    multi_label = config.data.multi_label and "data.multi_label"
    probe = config.probe and "probe"
    has_class_weights = config.class_weights and not (probe and config.class_weights == "balanced")
    small_epoch = (config.epoch_images or config.batch_size) < config.batch_size
    conflicts = (
        (local, sync.precision != "float32" and "sync.precision", "it sends no gradients"),
        (local, sync.batch_norm and "sync.batch_norm", "its devices hold different weights"),
        (local, config.ema.decay and "ema.decay", "its consensus is already an average"),
        (local, config.teacher and "teacher", "its checkpoints hold all that each device has"),
        (config.objective and "objective", config.loss and "loss", _BOTH_LOSSES),
        (config.objective and "objective", criterion, _BOTH_LOSSES),
        (config.loss and "loss", criterion, _BOTH_LOSSES),
        (own, sync.batch_norm and "sync.batch_norm", "rn50 cannot reach its norms"),
        (own, model.blur_pool and "model.blur_pool", "rn50 cannot reach its convolutions"),
        (own, model.blur_max_pool and "model.blur_max_pool", "rn50 cannot reach its pooling"),
        (other_family, model.blur_max_pool and "model.blur_max_pool", _ONLY_RESNETS),
        (inception, model.stochastic_depth and "model.stochastic_depth", "it has none"),
        (layer_norms, model.blur_pool and "model.blur_pool", "it strides only over whole patches"),
        (layer_norms, sync.batch_norm and "sync.batch_norm", "it has no batch norm"),
        (mixes, config.group_size == 1 and "group_size=1", "images pair within a group"),
        (
            augment.test_time and "augment.test_time",
            config.data.eval_flip and "data.eval_flip",
            "each of them chooses the views",
        ),
        (
            augment.translate >= config.data.smallest_size
            and f"augment.translate={augment.translate}",
            f"a training size of {config.data.smallest_size}",
            "a shift must leave some of the image",
        ),
        (multi_label, has_class_weights and "class_weights", "an image has no one class"),
        (probe, not config.init_from and "init_from=None", "it needs a pretrained model"),
        (probe, own or local or (config.ema.decay and "ema.decay"), _ONLY_A_HEAD),
        (probe, (config.loss and "loss") or (config.objective and "objective"), _ONLY_A_HEAD),
        (
            config.data.corrections and "data.corrections",
            config.data.decoded_max_size and "data.decoded_max_size",
            "decoded squares have the labels that rn50 prepare was given",
        ),
        (lars, config.optimizer.decay_norms and "optimizer.decay_norms", "it never decays norms"),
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
