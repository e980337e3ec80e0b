"""The sections of a `Config`: each setting with its default, its meaning and its constraint."""

import inspect
from dataclasses import dataclass

from rn50 import seams
from rn50.config import tuning
from rn50.config.settings import (
    BELOW_ONE,
    EACH_POSITIVE,
    FRACTION,
    NOT_NEGATIVE,
    POSITIVE,
    SEED,
    UP_TO_ONE,
    Constraint,
    Function,
    Section,
    one_of,
    setting,
    to_dict,
)

VITS = (
    *(f"vit_{size}_patch16_224" for size in ("tiny", "small", "base", "large")),
    *(f"vit_{size}_patch{patch}_224" for size in ("small", "base") for patch in (8, 32)),
    *(f"vit_{size}_patch16_plain" for size in ("small", "base")),
    *(f"deit3_{size}_patch16_224" for size in ("small", "base", "large")),
    *(f"vit_{s}_patch14{r}_dinov2" for r in ("", "_reg4") for s in ("small", "base", "large")),
)
# Each bundled model, and the module of `rn50.models` that defines its family.
FAMILIES = {
    **dict.fromkeys(("resnet8", "resnet20"), "resnet"),
    **{f"resnet{depth}{d}": "resnet" for d in ("", "d") for depth in (18, 34, 50, 101, 152)},
    "inception_resnet_v2": "inception",
    **dict.fromkeys(VITS, "vit"),
    **{f"convnext_{size}": "convnext" for size in ("tiny", "small", "base", "large")},
}
WITH_LAYER_NORMS = ("vit", "convnext")  # These families have no batch norm.


@dataclass(kw_only=True)
class DataConfig(Section):
    """`config.data`: where the images are, and how they are cropped and normalised."""

    path: str = setting(
        "imagenet2012",
        "A dataset in any layout of `docs/data.md`, a TFDS name, or `synthetic`.",
        Constraint("a path or a name", bool),
        may_change=True,  # The data may move. Its fingerprint is compared instead.
    )
    validation_path: str | None = setting(
        None, "The validation split, if it lies elsewhere.", may_change=True
    )
    validation_split: str = setting(
        "validation",
        "The split to validate on. CIFAR's recipes use `test`, which is otherwise left alone.",
        one_of("validation", "test"),
        may_change=True,
    )
    labels: str | None = setting(
        None,
        "A table that names the images and their classes. Images that it leaves out are not used.",
        may_change=True,
    )
    validation_labels: str | None = setting(
        None,
        "The validation split's table or devkit, if it is not found.",
        may_change=True,
    )
    corrections: str | None = setting(
        None,
        "A table that changes the labels of the images that it names, and leaves the rest alone, "
        "such as an edited one of `rn50 audit`.",
        may_change=True,
    )
    image_column: str | None = setting(
        None, "A table's column of images: its heading, or its number from 1.", may_change=True
    )
    label_column: str | None = setting(
        None,
        "Its column of classes. For a column for each class, all of them with commas between.",
        may_change=True,
    )
    split_column: str | None = setting(
        None,
        "Its column that says train, validation or test. `none` ignores any.",
        may_change=True,
    )
    split_values: str | None = setting(
        None,
        "What that column's values mean, as in `1=validation,2=test`. Others are for training.",
        may_change=True,
    )
    multi_label: bool = setting(
        False, "An image may have several classes, or none. Each class gets its own probability."
    )
    class_level: int | None = setting(
        None,
        "Which folder of an image's path is its class: 1 is the top one in its split, and -1 the "
        "one that holds it.",
        Constraint("not 0", bool),
        may_change=True,
    )
    skip_folders: str | None = setting(
        None,
        "Names of folders whose images are not used, such as `masks`, with commas between.",
        may_change=True,
    )
    split_by: str | None = setting(
        None,
        "A table's column whose rows stay in one split. If unset, one such as `patient_id` is "
        "found. `none` turns that off.",
        may_change=True,
    )
    accept: str | None = setting(
        None,
        "Kinds of ambiguity in the data that are not to stop the run, with commas between. Each "
        "message names its kind, such as `missing_images`.",
        may_change=True,
    )
    keep_copies: bool = setting(
        False,
        "Keep training images that are copies of images in the data's own validation split.",
        may_change=True,
    )
    holdout_fraction: float = setting(
        0.1,
        "Fraction of each class that is held out, where there is no validation split.",
        Constraint("above 0 and below 1", lambda value: 0 < value < 1),
    )
    holdout_seed: int = setting(0, "Decides which images are held out.", SEED)
    max_bad_fraction: float = setting(
        0.02,
        "The run stops when more than this fraction of a split, and more than 8 images, are "
        "bad. At 0 it stops for one.",
        BELOW_ONE,
        may_change=True,
    )
    exif_orientation: bool = setting(True, "Turn photos upright, as their EXIF tag says.")
    transparency: str = setting(
        "contrast",
        "`contrast` lays an image on white, black or grey, whichever hides the least of it. `drop` "
        "ignores the alpha channel, as PyTorch does.",
        one_of("contrast", "drop"),
    )
    pixel_range: tuple[float, ...] | str = setting(
        "auto",
        "The values that are black and white in 16-bit and float images. `auto` takes them from "
        "the training images, and `full` is 0 to 65,535, or to 255 for floats.",
        Constraint(
            "auto, full, or two rising numbers",
            lambda v: v in ("auto", "full") if isinstance(v, str) else len(v) == 2 and v[0] < v[1],
        ),
    )
    whole_above_aspect: float | None = setting(
        1.8,
        "An image whose long side is over this many times its short one is squeezed into the "
        "square whole, and not cropped.",
        Constraint("1 or more", lambda value: value >= 1),
    )
    train_size: int = setting(224, "Side of a training image, in pixels.", POSITIVE)
    early_sizes: tuple[int, ...] = setting(
        (),
        "Progressive resizing: smaller sides to train at first, each for as long.",
        EACH_POSITIVE,
    )
    early_fraction: float = setting(
        0.8, "Fraction of the run that has `data.early_sizes`.", BELOW_ONE
    )
    decoded_max_size: int = setting(
        0,
        "Training sizes up to this are cut from the squares of `rn50 prepare --decoded_side`, "
        "and larger ones from the originals.",
        NOT_NEGATIVE,
    )
    resident: bool = setting(
        False,
        "Keep the decoded images in device memory, and crop them there. It takes decoded squares, "
        "or images that all have one size.",
        may_change=True,
    )
    eval_size: int = setting(224, "Side of an evaluation image, in pixels.", POSITIVE)
    eval_crop_fraction: float = setting(
        0.875, "Fraction of the short side that evaluation keeps: 224 of 256 pixels.", UP_TO_ONE
    )
    eval_interpolation: str = setting(
        "bilinear", "How evaluation resizes.", one_of("bilinear", "bicubic")
    )
    eval_flip: bool = setting(False, "Evaluate the mirror image too, and average the logits.")
    eval_cache_gb: float = setting(
        8.0,
        "Memory on each host for validation images, so that they are decoded only once. "
        "It never takes over a quarter of what is free.",
        NOT_NEGATIVE,
        may_change=True,
    )
    crop_min_area: float = setting(
        0.08, "Least fraction of an image that a training crop covers.", UP_TO_ONE
    )
    crop_max_aspect: float = setting(
        4 / 3,
        "Greatest ratio of a training crop's long side to its short one.",
        Constraint("1 or more", lambda value: value >= 1),
    )
    flip: bool = setting(True, "Mirror half of the training images.")
    antialias: bool = setting(
        False, "Antialias the training resize, which is a little slower. Evaluation always does."
    )
    repeats: int = setting(1, "Crops of each image in a batch: repeated augmentation.", POSITIVE)
    mean: tuple[float, float, float] = setting(
        (0.485, 0.456, 0.406), "Subtracted from red, green and blue, on a scale of 0 to 1."
    )
    std: tuple[float, float, float] = setting(
        (0.229, 0.224, 0.225),
        "Divides red, green and blue, after `data.mean` is subtracted.",
        EACH_POSITIVE,
    )

    def as_published(self) -> None:
        """Takes the images and the splits as they are stored, as published ImageNet results do."""
        self.exif_orientation, self.transparency, self.whole_above_aspect = False, "drop", None
        self.keep_copies = True

    @property
    def smallest_size(self) -> int:
        """The least size that training images have in the course of a run."""
        return min([self.train_size, *self.early_sizes])

    def source_at(self, size: int) -> str:
        """Where training images of that size come from: `originals`, `squares` or `devices`."""
        has_squares = self.decoded_max_size >= self.smallest_size
        if has_squares and size > self.decoded_max_size:
            return "originals"
        return "devices" if self.resident else "squares" if has_squares else "originals"


@dataclass(kw_only=True)
class AugmentConfig(Section):
    """`config.augment`: the augmentation that follows the crop, on the devices."""

    translate: int = setting(
        0, "Pad and crop: shift each image by up to this many pixels each way.", NOT_NEGATIVE
    )
    translate_padding: str = setting(
        "black", "What a shift brings into view.", one_of("black", "reflect")
    )
    trivial: bool = setting(False, "TrivialAugment-wide.")
    rand_operations: int = setting(
        0, "RandAugment, as timm has it: operations drawn for each image. 0 is off.", NOT_NEGATIVE
    )
    rand_magnitude: float = setting(
        9.0, "RandAugment's mean strength.", Constraint("from 0 to 10", lambda v: 0 <= v <= 10)
    )
    rand_deviation: float = setting(0.5, "The standard deviation of that strength.", NOT_NEGATIVE)
    color_jitter: float = setting(
        0.0, "The most that brightness, contrast and saturation change, as a fraction.", FRACTION
    )
    vertical_flip: bool = setting(False, "Turn half of the training images upside down.")
    custom: seams.Augmentation | seams.AugmentationOfExamples | None = setting(
        None, "Your own augmentation: from a key and a group's floats of 0 to 255 to the same."
    )
    erase_probability: float = setting(0.0, "Fraction of images that have a box erased.", FRACTION)
    mixup_alpha: float = setting(0.0, "Mixup's alpha. 0 is off.", NOT_NEGATIVE)
    cutmix_alpha: float = setting(
        0.0, "CutMix's alpha. 0 is off. With both, each group gets one of them.", NOT_NEGATIVE
    )
    test_time: seams.TestTimeAugmentation | None = setting(
        None, "Your own test-time augmentation: from `(forward, images)` to logits."
    )

    @property
    def needs_examples(self) -> bool:
        """Whether `custom` requires a third argument, which says which images it has."""
        try:
            parameters = inspect.signature(self.custom).parameters.values()  # type: ignore[arg-type]
        except (TypeError, ValueError):  # There is none, or it is a built-in.
            return False
        by_position = (p for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD)
        return sum(p.default is p.empty for p in by_position) > 2


@dataclass(kw_only=True)
class ModelConfig(Section):
    """`config.model`: the model, and how its weights start."""

    name: str = setting(
        "resnet50",
        "The model. `resnet8` and `resnet20` are for small images, and a `d` is ResNet-D.",
        one_of(*FAMILIES),
    )
    module: Function | None = setting(
        None, "Your own model, in place of `name`: from the number of classes to a Flax module."
    )
    init_from_data: seams.Initializer | None = setting(
        None, "Your own starting weights: from `(variables, sample)` to the variables."
    )
    blur_pool: bool = setting(False, "Blur before each strided convolution but the first.")
    blur_max_pool: bool = setting(
        False, "A ResNet's max-pool takes the maximum at every pixel, then a strided blur."
    )
    stochastic_depth: float = setting(
        0.0, "An image's chance to skip the last block. It is 0 for the first.", BELOW_ONE
    )
    norm_epsilon: float = setting(1e-6, "A ViT's layer norms add this to the variance.", POSITIVE)
    position_grid: int | None = setting(
        None,
        "A ViT has positions for a square of this many patches, and resizes them for any other. "
        "If unset, it is what timm's model of that name has.",
        POSITIVE,
    )
    antialias_positions: bool = setting(
        True, "Antialias when resizing those positions, as timm does and Transformers does not."
    )
    with_patch_mean: bool = setting(
        False, "Give a ViT's head the mean of the patches, as well as the class token."
    )
    freeze: str | None = setting(
        None, "Layers that stay as they are, such as `stem,stage1`. `backbone` is all but the head."
    )
    norm_momentum: float = setting(
        0.9, "Fraction of batch norm's running statistics that a step keeps.", BELOW_ONE
    )
    zero_init_residual: bool = setting(
        True, "Start each block's last norm scale at 0, so that the block starts as the identity."
    )
    weight_init: str = setting(
        "fan_out",
        "He's normal by `fan_out`, with the head from N(0, 0.01), or by `fan_in`, the head too.",
        one_of("fan_out", "fan_in"),
    )
    norm_scale_init: str = setting(
        "ones", "Norm scales start as `ones`, or `uniform` from 0 to 1.", one_of("ones", "uniform")
    )
    head_bias_init: str = setting(
        "zeros",
        "The head's bias starts as `zeros`, or at the log `prior` of a class, -ln(classes).",
        one_of("zeros", "prior"),
    )
    tuning: str = setting(
        "auto",
        "The speed-ups to use: `auto`, `plain`, or names from `rn50 bench --tune`, with commas.",
        Constraint(
            f"auto, plain, or some of {', '.join(tuning.Tuning._fields)}, with commas between",
            tuning.is_choice,
        ),
        may_change=True,
    )

    @property
    def family(self) -> str:
        """The module of `rn50.models` that defines the model."""
        return "custom" if self.module else FAMILIES[self.name]

    @property
    def title(self) -> str:
        """What to call the model: its `name`, or that of the user's `module`."""
        return str(to_dict(self)["module"] or self.name)


@dataclass(kw_only=True)
class OptimizerConfig(Section):
    """`config.optimizer`: the optimizer, its learning-rate schedule and weight decay."""

    name: str = setting(
        "sgd",
        "The optimizer. `sgdw` is SGD with decoupled weight decay.",
        one_of("sgd", "sgdw", "lars", "lamb", "adamw", "rmsprop"),
    )
    transform: seams.Transform | None = setting(
        None, "Your own optimizer, in place of `name`: from a step's learning rate to Optax's."
    )
    learning_rate: float = setting(
        0.256,
        "Peak learning rate for 256 images. It is scaled by `batch_size` / 256.",
        NOT_NEGATIVE,
    )
    absolute_learning_rate: float | None = setting(
        None, "The peak learning rate for any batch, in place of `learning_rate`.", NOT_NEGATIVE
    )
    vit_rate_factors: tuple[float, ...] = setting(
        (1.0, 1.0),
        "For a ViT or a ConvNeXt, these multiply `learning_rate` and `head_rate_factor`. A "
        "ResNet's learning rate would ruin their pretrained weights.",
        Constraint("two numbers above 0", lambda v: len(v) == 2 and min(v) > 0),
    )
    layer_decay: float = setting(
        1.0,
        "Layer-wise decay: each layer or block has this fraction of the next one's learning rate.",
        UP_TO_ONE,
    )
    head_rate_factor: float = setting(
        1.0, "Multiplies the learning rate of the layer called `head`, which may be new.", POSITIVE
    )
    warmup_epochs: float = setting(5.0, "Length of the linear warm-up, in epochs.", NOT_NEGATIVE)
    max_warmup_fraction: float = setting(
        0.5, "A warm-up that would take more of the run than this takes a tenth of it.", UP_TO_ONE
    )
    warmup_start_fraction: float = setting(
        0.0, "The first learning rate, as a fraction of the peak.", FRACTION
    )
    warmup_start_rate: float | None = setting(
        None, "The first learning rate, unscaled, in place of `warmup_start_fraction`.", POSITIVE
    )
    schedule: str = setting(
        "cosine",
        "How the learning rate falls after the warm-up.",
        one_of("cosine", "step", "linear", "polynomial", "exponential"),
    )
    final_fraction: float = setting(
        0.0, "The lowest learning rate, as a fraction of the peak.", FRACTION
    )
    decay_epochs: tuple[float, ...] = setting(
        (30, 60, 80), "`step`: the epochs at which the learning rate drops.", EACH_POSITIVE
    )
    decay_every_epochs: float = setting(
        30.0,
        "`exponential`: the epochs in which the learning rate falls by `decay_factor`.",
        POSITIVE,
    )
    decay_factor: float = setting(
        0.1, "`step` and `exponential`: what each drop multiplies the learning rate by.", UP_TO_ONE
    )
    power: float = setting(2.0, "`polynomial`: the exponent of the decay.", POSITIVE)
    momentum: float = setting(0.875, "The momentum, which is beta1 for AdamW and LAMB.", BELOW_ONE)
    nesterov: bool = setting(True, "`sgd` and `sgdw`: use Nesterov's momentum.")
    beta2: float = setting(
        0.999, "AdamW, LAMB and RMSprop: the decay of the mean squared gradient.", BELOW_ONE
    )
    epsilon: float = setting(
        1e-8, "AdamW, LAMB and RMSprop: added to the denominator for stability.", POSITIVE
    )
    weight_decay: float = setting(
        1 / 32768, "Weight decay, on the weights of convolutions and dense layers.", NOT_NEGATIVE
    )
    decay_norms: bool = setting(False, "Apply weight decay to norms and biases too.")
    decay_embeddings: bool = setting(
        False,
        "Apply it to positions, tokens, embeddings and biases that have two or more axes. Their "
        "names tell them apart.",
    )
    no_decay: str | None = setting(
        None, "Layers or weights that get no weight decay, such as `head,stage4*/conv1`."
    )
    clip_norm: float | None = setting(
        None, "Gradient clipping: the limit on the global norm.", POSITIVE
    )


@dataclass(kw_only=True)
class EmaConfig(Section):
    """`config.ema`: an exponential moving average of the weights, evaluated beside them."""

    decay: float = setting(
        0.0, "Decay of the exponential moving average of the weights. 0 is off.", BELOW_ONE
    )
    every_steps: int = setting(1, "Steps between updates of the moving average.", POSITIVE)


@dataclass(kw_only=True)
class SyncConfig(Section):
    """`config.sync`: how the devices keep their weights in step."""

    rule: str = setting(
        "bsp",
        "`bsp` sums gradients at every step. The others exchange weights now and then.",
        one_of("bsp", "easgd", "gosgd"),
    )
    precision: str = setting(
        "float32",
        "`bsp`: the type in which gradients travel.",
        one_of("float32", "bfloat16", "float16"),
        may_change=True,
    )
    batch_norm: bool = setting(False, "`bsp`: batch norm over the whole batch, on all devices.")
    every_steps: int = setting(10, "`easgd`: steps between exchanges.", POSITIVE)
    elasticity: float = setting(
        0.9, "`easgd`: how far an exchange takes the centre to the replicas' mean.", UP_TO_ONE
    )
    probability: float = setting(0.01, "`gosgd`: a replica's chance to send at a step.", FRACTION)


@dataclass(kw_only=True)
class CheckpointConfig(Section):
    """`config.checkpoint`: when to save, and how many checkpoints to keep."""

    every_steps: int = setting(
        0, "Save at every multiple of this step. 0 is never.", NOT_NEGATIVE, may_change=True
    )
    every_minutes: float = setting(
        10.0, "Save this long after the last save. 0 is never.", NOT_NEGATIVE, may_change=True
    )
    keep: int = setting(
        3,
        "How many of the latest checkpoints to keep, besides the best.",
        POSITIVE,
        may_change=True,
    )


@dataclass(kw_only=True)
class NetworkConfig(Section):
    """`config.network`: the interconnect that NCCL uses between GPUs."""

    interface: str | None = setting(
        None, "The network interface for NCCL, such as `eth0`.", may_change=True
    )
    ib_adapter: str | None = setting(
        None, "The InfiniBand adapters for NCCL, such as `mlx5_0,mlx5_1`.", may_change=True
    )
    tcp: bool = setting(False, "Use plain TCP between hosts, not InfiniBand.", may_change=True)
    strict: bool = setting(
        False, "Refuse to train if peer-to-peer fails, rather than switch it off.", may_change=True
    )
    check_timeout: float = setting(
        120.0, "Seconds for each try of the start-up all-reduce on GPUs.", POSITIVE, may_change=True
    )


@dataclass(kw_only=True)
class ProfileConfig(Section):
    """`config.profile`: which steps the JAX profiler records."""

    after_step: int | None = setting(
        None,
        "Record a JAX profile of the steps after this one, and after each later resume.",
        POSITIVE,
        may_change=True,
    )
    steps: int = setting(5, "How many steps the profile covers.", POSITIVE, may_change=True)
