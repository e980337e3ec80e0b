"""Every setting, with its default and its check. A config file's `get_config` returns a `Config`.

The defaults are NVIDIA's 90-epoch ImageNet recipe; `docs/configuration.md` states the deviations.
"""

from dataclasses import dataclass, field

from rn50 import settings
from rn50.errors import InputError
from rn50.settings import (
    BELOW_ONE,
    NOT_NEGATIVE,
    POSITIVE,
    UP_TO_ONE,
    Rule,
    Section,
    one_of,
    setting,
)

__all__ = [
    "CheckpointConfig",
    "Config",
    "DataConfig",
    "ModelConfig",
    "NetworkConfig",
    "OptimizerConfig",
    "ProfileConfig",
]


@dataclass(kw_only=True)
class DataConfig(Section):
    path: str = setting(
        "imagenet2012",
        "Class folders, a prepared TFDS dataset (its folder or its name), or `synthetic`.",
        Rule("a path or a name", bool),
        may_change=True,  # The data may move. Its fingerprint is compared instead.
    )
    train_size: int = setting(224, "Side of a training image, in pixels.", POSITIVE)
    eval_size: int = setting(224, "Side of an evaluation image, in pixels.", POSITIVE)
    eval_crop_fraction: float = setting(
        0.875, "Share of the short side that evaluation keeps: 224 of 256 pixels.", UP_TO_ONE
    )
    crop_min_area: float = setting(0.08, "Least share of an image in a training crop.", UP_TO_ONE)
    crop_max_aspect: float = setting(
        4 / 3,
        "Greatest ratio of a training crop's long side to its short one.",
        Rule("1 or more", lambda value: value >= 1),
    )
    flip: bool = setting(True, "Mirror half of the training images.")
    antialias: bool = setting(
        False, "Antialias the training resize, which is slower. Evaluation always does."
    )
    mean: tuple[float, float, float] = setting(
        (0.485, 0.456, 0.406), "Subtracted from red, green and blue, on a scale of 0 to 1."
    )
    std: tuple[float, float, float] = setting(
        (0.229, 0.224, 0.225),
        "Then divides red, green and blue.",
        Rule("each above 0", lambda values: min(values) > 0),
    )


@dataclass(kw_only=True)
class ModelConfig(Section):
    name: str = setting(
        "resnet50",
        "The network. `resnet8` is for small images.",
        one_of("resnet8", "resnet18", "resnet34", "resnet50", "resnet101", "resnet152"),
    )
    norm_momentum: float = setting(
        0.9, "Share of batch norm's running statistics that a step keeps.", BELOW_ONE
    )
    zero_init_residual: bool = setting(
        True, "Start each block's last norm scale at 0, so that the block starts as the identity."
    )


@dataclass(kw_only=True)
class OptimizerConfig(Section):
    name: str = setting("sgd", "The update rule.", one_of("sgd"))
    learning_rate: float = setting(
        0.256, "Peak rate for 256 images. It is scaled by `batch_size` / 256.", NOT_NEGATIVE
    )
    warmup_epochs: float = setting(
        5.0, "Length of the linear warm-up, which a cosine decay to 0 follows.", NOT_NEGATIVE
    )
    momentum: float = setting(0.875, "Share of the velocity that a step keeps.", BELOW_ONE)
    nesterov: bool = setting(True, "Use Nesterov's momentum.")
    weight_decay: float = setting(
        1 / 32768, "L2 decay on kernels. Norms and biases have none.", NOT_NEGATIVE
    )


@dataclass(kw_only=True)
class CheckpointConfig(Section):
    every_steps: int = setting(
        0, "Save at every multiple of this step. 0 is never.", NOT_NEGATIVE, may_change=True
    )
    every_minutes: float = setting(
        10.0, "Save this long after the last save. 0 is never.", NOT_NEGATIVE, may_change=True
    )
    keep: int = setting(
        3, "How many of the latest to keep, besides the best.", POSITIVE, may_change=True
    )


@dataclass(kw_only=True)
class NetworkConfig(Section):
    interface: str | None = setting(
        None, "The network interface for NCCL, such as `eth0`.", may_change=True
    )
    ib_adapter: str | None = setting(
        None, "The InfiniBand adapters for NCCL, such as `mlx5_0,mlx5_1`.", may_change=True
    )
    tcp: bool = setting(False, "Use plain TCP between hosts, not InfiniBand.", may_change=True)
    strict: bool = setting(
        False, "Refuse to train if peer-to-peer fails, and not switch it off.", may_change=True
    )
    check_timeout: float = setting(
        120.0, "Seconds for each try of the start-up all-reduce on GPUs.", POSITIVE, may_change=True
    )


@dataclass(kw_only=True)
class ProfileConfig(Section):
    after_step: int | None = setting(
        None, "Record a JAX profile of the steps after this one.", POSITIVE, may_change=True
    )
    steps: int = setting(5, "How many steps the profile covers.", POSITIVE, may_change=True)


@dataclass(kw_only=True)
class Config(Section):
    platform: str = setting(
        "auto",
        "`gpu` never falls back. `cpu` makes `devices` virtual devices.",
        one_of("auto", "gpu", "cpu"),
        may_change=True,
    )
    devices: int | None = setting(
        None, "Devices on each host. All visible ones if unset.", POSITIVE, may_change=True
    )
    precision: str = setting(
        "auto",
        "Type of the activations. `auto` is bfloat16, but float16 on Turing and float32 on CPU.",
        one_of("auto", "bfloat16", "float16", "float32"),
        may_change=True,
    )
    batch_size: int = setting(1024, "Images in one update, over all devices.", POSITIVE)
    group_size: int = setting(32, "Images that share batch-norm statistics.", POSITIVE)
    device_batch_limit: int | None = setting(
        256,
        "The most images that a device works on at once. A larger share is accumulated.",
        POSITIVE,
        may_change=True,
    )
    epochs: float = setting(90.0, "Length of the schedule.", POSITIVE)
    steps: int | None = setting(None, "Length of the schedule, in place of `epochs`.", POSITIVE)
    stop_at_step: int | None = setting(
        None, "Save and stop here, without changing the schedule.", POSITIVE, may_change=True
    )
    eval_every_epochs: float = setting(
        1.0, "How often to evaluate, besides at the end. 0 is never.", NOT_NEGATIVE, may_change=True
    )
    log_every: int = setting(100, "Steps between metrics.", POSITIVE, may_change=True)
    label_smoothing: float = setting(
        0.1, "Share of each training target that is spread over all classes.", BELOW_ONE
    )
    seed: int = setting(
        0,
        "Decides the first weights, the order of the data and every crop.",
        Rule("from 0 to 4294967295", lambda value: 0 <= value < 2**32),
    )
    allow_changes: bool = setting(
        False, "Resume even though the recipe or the data has changed.", may_change=True
    )
    stall_timeout: float = setting(
        300.0, "Seconds without progress after which the job ends.", POSITIVE, may_change=True
    )
    compile_timeout: float = setting(
        1800.0, "The same, for compiling and the step that follows it.", POSITIVE, may_change=True
    )

    data: DataConfig = field(default_factory=DataConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    network: NetworkConfig = field(default_factory=NetworkConfig)
    profile: ProfileConfig = field(default_factory=ProfileConfig)

    def validate(self) -> None:
        """Raises `InputError` for the first value that cannot work."""
        for entry in settings.entries(self):
            entry.check()
        batch, group = self.batch_size, self.group_size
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
        if self.device_batch_limit is not None and self.device_batch_limit < group:
            raise InputError(
                f"device_batch_limit={self.device_batch_limit} is less than group_size={group}, "
                f"and a group is never split. Raise the limit to {group}, or lower group_size."
            )
