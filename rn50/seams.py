"""The types of the functions that a config can supply. `docs/extending.md` shows each in use.

Each is written for one group of images, and rn50 maps it over the groups and the devices.
"""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

if TYPE_CHECKING:  # A config is read before JAX is imported.
    from jax import Array
    from optax import GradientTransformation


class Batch(NamedTuple):
    """One group, augmented."""

    images: "Array"  # Normalised NHWC, in the run's precision.
    targets: "Array"  # Each class's fraction of each image, after mixing and smoothing.
    labels: "Array"  # Each image's class before mixing.


class Forward(Protocol):
    """The model, with this step's weights."""

    def __call__(self, images: "Array", /, *args: Any, train: bool = True, **kwargs: Any) -> Any:
        """What the module returns. With `train`, the running statistics follow each call."""


class Teacher(Protocol):
    """The frozen model of `config.teacher`."""

    def __call__(self, images: "Array", /) -> "Array":
        """Its float32 logits for the data's classes, from images that suit the student."""


class Context(NamedTuple):
    """All else that an objective may want."""

    key: "Array"  # Random, and decided by the seed, the step and the group's place in the batch.
    progress: "Array"  # From 0 at the first step towards 1.
    classes: int
    class_counts: "Array"  # Of the training images.
    extra: Mapping[str, Any]
    teacher: Teacher


class Objective(Protocol):
    """What training minimises: `config.objective`."""

    def __call__(
        self, forward: Forward, batch: Batch, context: Context, /
    ) -> "Array | tuple[Array, Mapping[str, Array]]":
        """A loss for each image, and perhaps further values for each, whose means are logged."""


class Loss(Protocol):
    """The short form of an objective: `config.loss`."""

    def __call__(self, logits: "Array", targets: "Array", /) -> "Array":
        """A loss for each image."""


class Transform(Protocol):
    """An optimizer: `config.optimizer.transform`."""

    def __call__(self, learning_rate: Any, /) -> "GradientTransformation":
        """The Optax optimizer for one step's learning rate. Its state lasts from step to step."""


class Examples(NamedTuple):
    """Which training images a group holds, and in which pass over the data."""

    ids: "Array"  # Each image's number in the training split.
    keys: "Array"  # A random key for each image, which is the same in every epoch.
    epoch: "Array"  # From 0.


class Augmentation(Protocol):
    """An augmentation: `config.augment.custom`."""

    def __call__(self, key: "Array", images: "Array", /) -> "Array":
        """The changed images. Both are NHWC floats from 0 to 255."""


class AugmentationOfExamples(Protocol):
    """The long form of `config.augment.custom`, which is also told which images it has."""

    def __call__(self, key: "Array", images: "Array", examples: Examples, /) -> "Array":
        """The changed images. Both are NHWC floats from 0 to 255."""


class TestTimeAugmentation(Protocol):
    """How evaluation looks at an image: `config.augment.test_time`."""

    def __call__(self, forward: Callable[["Array"], "Array"], images: "Array", /) -> "Array":
        """The logits of normalised NHWC images. `forward` gives the model's for one view."""


class Initializer(Protocol):
    """Starting weights that depend on the data: `config.model.init_from_data`."""

    def __call__(self, variables: dict[str, Any], sample: Callable[[int], Batch], /) -> Any:
        """The variables to start from. `sample(count)` gives unaugmented training images."""


class Metric(Protocol):
    """A value of `config.metrics`."""

    def __call__(self, logits: "Array", labels: "Array", /) -> "Array":
        """A number or a truth value for each image. The mean is logged."""


class Logger(Protocol):
    """An item of `config.loggers`. It may also have `start(run)`, `end(state)` and `close()`."""

    def __call__(self, row: dict[str, Any], /) -> object:
        """Takes a row of `metrics.jsonl`."""
