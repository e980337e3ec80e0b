"""Each command's flags. The docstring of the function that declares them is its help."""

import inspect
from collections.abc import Callable
from typing import NamedTuple

from rn50.cli.options import Options
from rn50.cluster.cards import CARDS

CORES_A_GPU = 16


def _train(options: Options) -> None:
    """Trains a model. Running the same command again resumes where it stopped.

    python train.py --config=configs/rn50_4gpu.py [--workdir=DIR] [--config.KEY=VALUE ...]
    rn50 train --config=demo
    """
    options.add_config_flag(required=True)
    options.add_workdir_flag()
    options.switch("dry_run", "Only checks the config, the data and the free space. Needs no GPU.")
    options.add_overwrite_flag(
        "another program's files in the run folder, such as its metrics.jsonl"
    )
    options.add_launch_flags()
    options.number(
        "min_processes", "Goes on without lost hosts, while this many processes remain.", least=1
    )


def _data(options: Options) -> None:
    """Says what a dataset holds: its format, splits and classes. It writes nothing in it.

      rn50 data PATH [--labels=FILE] [--list=FILE.csv] [--check] [--picture=batch.png]

    PATH is what data.path takes. With --config, the config's path and augmentation are used.
    """
    options.add_config_flag()
    options.take_paths()
    options.add_data_flags()
    options.output(
        "list", "FILE.csv", "Writes each image, label and split. --labels takes it back."
    )
    options.switch("check", "Decodes every image, and lists the bad ones.")
    options.output("picture", "FILE.png", "Draws a batch as training sees it, with its labels.")
    options.add_overwrite_flag()
    options.switch("json", "Prints the report as JSON, and nothing else.")


def _prepare(options: Options) -> None:
    """Writes any dataset as a shuffled TFDS dataset. After an interruption, run it again to resume.

      rn50 prepare --data=PATH --output=DIR [--short_side=288] [--decoded_side=256]

    Only Parquet, Arrow, .rec, .hkl and compressed archives need it. Downscaling makes any dataset
    cheaper to decode, and decoded squares spare a run decoding at all.
    """
    options.path("data", "PATH", "What data.path takes, or one of those formats.")
    options.add_data_flags()
    options.path("output", "DIR", "A new or empty folder, outside the data.")
    options.number("short_side", "Shrinks larger images until their short side is this.", least=1)
    options.number("quality", "The JPEG quality of those images. By default, 90.", 90, 1, 100)
    options.number(
        "decoded_side",
        "Also stores each training image decoded, as a square of this side: 256 suits ImageNet.",
        least=1,
        most=2048,
    )
    options.add_overwrite_flag("an output that was prepared from other data, or with other options")
    options.require("data", "output")


def _eval(options: Options) -> None:
    """Evaluates weights on a dataset's validation split, or on all of a path with only one split.

      rn50 eval --weights=W --data=PATH [--split=test] [--against=W] [--per_class]
                [--output=FILE.csv] [--report=FILE.html] [--json]

    The model and the preprocessing come with the weights. Classes are matched by name. Images that
    the weights were trained on are left out.
    """
    options.add_config_flag()
    options.add_weights_flag()
    options.path("against", "W", "Other weights, to compare on the same images by a paired test.")
    options.path("data", "PATH", "What data.path takes.")
    splits = "train", "validation", "test"
    options.choice("split", "NAME", "The split to score: train, validation or test.", splits)
    options.add_data_flags()
    options.switch("per_class", "Also gives each class's accuracy, precision and F1.")
    options.switch("limit_classes", "Predicts only among the data's classes, as ImageNet-R does.")
    options.output("output", "FILE.csv", "Writes each image's label, prediction and probability.")
    options.output("report", "FILE.html", "Writes a page of the classes, confusions and mistakes.")
    options.add_overwrite_flag()
    options.switch("json", "Prints the result as JSON, and nothing else.")
    options.add_launch_flags()
    options.require("weights", "data")


def _predict(options: Options) -> None:
    """Says what is in images.

    rn50 predict --weights=W IMAGE_OR_FOLDER... [--top=5] [--output=FILE.csv]
    """
    options.add_config_flag()
    options.take_paths("Name an image or a folder: rn50 predict --weights=W IMAGE_OR_FOLDER...")
    options.add_weights_flag()
    options.number("top", "How many classes to give for each image. By default, 5.", 5, least=1)
    options.output("output", "FILE.csv", "Writes a row for each image there, and prints none.")
    options.add_overwrite_flag()
    options.require("weights")


def _embed(options: Options) -> None:
    """Writes the features of images: what the model's head is given.

      rn50 embed --weights=W --data=PATH --output=FILE.npz
      rn50 embed --weights=W IMAGE_OR_FOLDER... --output=FILE.npz

    The weights may be a backbone with no head, or with another.
    """
    options.add_config_flag()
    options.take_paths("Give either --data=PATH, or images and folders of them.", instead="data")
    options.add_weights_flag()
    options.path("data", "PATH", "What data.path takes. It adds the arrays labels and splits.")
    options.add_data_flags()
    options.output(
        "output", "FILE.npz", "Gets the arrays paths and features, a row for each image."
    )
    options.add_overwrite_flag()
    options.require("weights", "output")


def _audit(options: Options) -> None:
    """Lists a dataset's likely wrong labels and its near-duplicates. It changes no data.

      rn50 audit --data=PATH --output=FILE.csv [--report=FILE.html] [--weights=W]

    Edit the table's column label, and give the table back as data.corrections.
    """
    options.add_config_flag()
    options.path("data", "PATH", "What data.path takes.")
    options.add_data_flags()
    options.add_weights_flag(default="hf:facebook/dinov2-small")
    options.output("output", "FILE.csv", "Gets a row for each finding, the likeliest first.")
    options.output("report", "FILE.html", "Writes a page with the pictures.")
    options.add_overwrite_flag()
    options.require("data", "output")


def _export(options: Options) -> None:
    """Writes weights as safetensors, or the whole model as ONNX.

      rn50 export --weights=W --output=FILE.safetensors
      rn50 export --weights=W --output=FILE.onnx

    A model that torchvision or timm has gets their names, and loads there strictly. For ONNX, a
    model of your own needs its --config.
    """
    options.add_config_flag()
    options.add_weights_flag()
    options.output(
        "output",
        "FILE",
        "The file to write, ending in .safetensors or .onnx.",
        ".safetensors",
        ".onnx",
    )
    options.add_overwrite_flag()
    options.require("weights", "output")


def _report(options: Options) -> None:
    """Prints a table of runs, and writes one self-contained HTML page about them.

    rn50 report RUN... [--output=FILE.html] [--csv=FILE.csv] [--over=epoch]
    """
    options.take_paths("Name a run folder: rn50 report RUN...")
    options.path(
        "output", "FILE.html", "Where to write it. By default, report.html in the first run."
    )
    options.output("csv", "FILE.csv", "Also writes the table there.")
    axes = "step", "epoch", "time"
    options.choice("over", "AXIS", "What the charts run over: step, epoch or time.", axes, "step")
    options.add_overwrite_flag()


def _doctor(options: Options) -> None:
    """Checks that this machine, or under srun this cluster, is fit to train. It writes nothing.

      rn50 doctor [--config=rn50_4gpu] [--json]

    With a config it also checks the data and the run folder. It exits 2 if it finds an error.
    """
    options.add_config_flag()
    options.add_workdir_flag()
    options.switch("json", "Prints the findings as JSON, and nothing else.")
    options.add_launch_flags()


def _plan(options: Options) -> None:
    """Compiles a config's real step for a GPU, on a machine that needs none.

    rn50 plan --config=rn50_4gpu --gpu=h100 [--config.devices=N] [--hosts=N] [--json]
    """
    options.add_config_flag(required=True)
    options.choice("gpu", "NAME", f"The card: {', '.join(CARDS)}. By default, h100.", CARDS, "h100")
    options.number("hosts", "How many hosts, each with the config's devices.", 1, least=1)
    options.number("cores", f"Each host's CPU cores. By default, {CORES_A_GPU} a GPU.", least=1)
    options.switch("json", "Prints the plan as JSON, and nothing else.")


def _bench(options: Options) -> None:
    """Measures the input, the step and the all-reduce here, and names the bottleneck.

    rn50 bench --config=rn50_4gpu [--config.data.path=synthetic] [--json]
    rn50 bench --config=mosaic --config.data.path=synthetic --tune
    srun --ntasks-per-node=1 rn50 bench --config=rn50_8gpu --config.data.path=synthetic --accept
    """
    options.add_config_flag(required=True)
    options.duration("seconds", "About how long each measurement runs. By default, 5.", 5)
    options.switch(
        "accept", "Also scales from 1 device, and times each. Exits 1 on an outlier or a bad link."
    )
    options.number("tolerance", "An outlier is this many percent under the median (10).", 10)
    options.switch("tune", "Times the speed-ups instead, and prints the best model.tuning.")
    options.switch("json", "Prints the results as JSON, and nothing else.")
    options.add_launch_flags()
    options.exclusive("tune", "accept")


class Command(NamedTuple):
    """What a command is for, and the function that declares its flags."""

    purpose: str
    declare: Callable[[Options], None]


COMMANDS = {
    "train": Command("train a model, or resume a run", _train),
    "data": Command("say what a dataset holds, and find its bad files", _data),
    "audit": Command("find a dataset's wrong labels and near-duplicates", _audit),
    "prepare": Command("write any dataset as a TFDS dataset, downscaled if you like", _prepare),
    "eval": Command("evaluate weights on a dataset, and see their mistakes", _eval),
    "predict": Command("say what is in images", _predict),
    "embed": Command("write the features of images", _embed),
    "export": Command("write weights as safetensors or ONNX", _export),
    "report": Command("write an HTML page about one run, or several", _report),
    "doctor": Command("check that this machine or cluster is fit to train", _doctor),
    "plan": Command("compile a config for a GPU without one: memory, and estimated speed", _plan),
    "bench": Command("measure the input, the step and the all-reduce here", _bench),
}


def options_of(command: str) -> Options:
    """A command's flags, ready to be parsed."""
    declare = COMMANDS[command].declare
    declare(options := Options(command, inspect.getdoc(declare) or ""))
    return options
