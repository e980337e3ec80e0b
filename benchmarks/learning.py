"""Shows that rn50 learns. Each exits 1 if its mark is missed.

python -m benchmarks.learning fashion    the whole of Fashion-MNIST: 91% within 30 minutes
python -m benchmarks.learning sync       the demo on 4 devices: each rule within 3 points of BSP
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import rn50
from rn50 import config_file
from rn50.config import Config


def fashion(options: argparse.Namespace, scratch: Path) -> bool:
    """Trains on all of Fashion-MNIST. Returns whether it reached 91% within 30 minutes."""
    from scripts.cut_demo_data import examples

    for split, prefix in (("train", "train"), ("val", "t10k")):
        for number, example in examples(options.source, prefix, per_class=sys.maxsize):
            path = scratch / f"data/{split}/{example['label']}/{number}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(example["image"])
    config = config_file.load("demo")
    config.data.path = str(scratch / "data")
    config.batch_size, config.epochs, config.eval_every_epochs, config.log_every = 128, 14, 7, 1000
    config.optimizer.learning_rate = 0.4
    start = time.monotonic()
    top1 = _final_top1(config, scratch / "run")
    minutes = (time.monotonic() - start) / 60
    print(f"\nThe last evaluation gives {top1:.2%}, after {minutes:.1f} minutes.")
    return top1 > 0.91 and minutes < 30


def sync(options: argparse.Namespace, scratch: Path) -> bool:
    """Trains the demo under each sync rule. Returns whether all are within 3 points of BSP."""
    top1 = {}
    for rule in ("bsp", "easgd", "gosgd"):
        config = config_file.load("demo", ["--config.devices=4", f"--config.sync.rule={rule}"])
        config.epochs, config.eval_every_epochs, config.log_every = options.epochs, 0, 1000
        top1[rule] = _final_top1(config, scratch / rule)
    print("\n" + ", ".join(f"{rule} {value:.1%}" for rule, value in top1.items()))
    return min(top1.values()) >= top1["bsp"] - 0.03


def _final_top1(config: Config, workdir: Path) -> float:
    return float(rn50.read_metrics(rn50.train(config, workdir))[-1]["top1"])


def main() -> None:
    """Runs the training that the command line names."""
    measures = {"fashion": fashion, "sync": sync}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("what", choices=measures)
    parser.add_argument(
        "--source",
        type=Path,
        default="/usr/share/datasets/fashion-mnist",
        help="where `apt-get install dataset-fashion-mnist` has put it",
    )
    parser.add_argument("--epochs", type=int, default=40, help="for sync")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(not measures[options.what](options, Path(scratch)))


if __name__ == "__main__":
    main()
