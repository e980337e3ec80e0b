"""Runs rn50 beside its peers, in turns, and prints medians, spread and ratios.

python -m benchmarks.compare input --photos=DIR [--torch_python=PYTHON]
python -m benchmarks.compare step [--torch_python=PYTHON]
python -m benchmarks.compare airbench [--torch_python=PYTHON]
python -m benchmarks.compare timm [--model=NAME] [--torch_python=PYTHON]
python -m benchmarks.compare sizes           (the CPU's step at each image size)
python -m benchmarks.compare compiled        (needs the CUDA wheels, and no GPU)
"""

import argparse
import itertools
import os
import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks import inputs
from benchmarks.harness import Contender, Runner, interleave, show
from benchmarks.steps import update_of
from rn50.cluster import allocator
from rn50.config import tuning
from rn50.startup import environment

_CPU = {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": ""}


def compare_input(options: argparse.Namespace) -> None:
    """Times the input pipelines in turns, and prints a table for each kind of resize."""
    work = {"folder": str(options.photos.resolve()), "count": options.images}

    def of_kind(antialias: bool) -> list[Contender]:
        kind, own = "antialiased" if antialias else "plain", work | {"antialias": antialias}
        return [
            Contender(f"rn50, {kind}", "benchmarks.inputs:rn50", own),
            Contender(f"tf.data, {kind}", "benchmarks.inputs:plain_tf_data", own),
            *(
                Contender(
                    f"torchvision, {decoder} decoding, {kind}",
                    "benchmarks.inputs:torchvision",
                    own | {"decoder": decoder},
                    options.torch_python,
                )
                for decoder in (("tensor", "PIL") if antialias else ("tensor",))
            ),
        ]

    with tempfile.TemporaryDirectory() as scratch:
        shrunk = inputs.prepare(
            str(work["folder"]), options.images, Path(scratch, "shrunk"), "--short_side=256"
        )
        plain, antialiased = of_kind(antialias=False), of_kind(antialias=True)
        plain += [
            Contender("decoding alone", "benchmarks.inputs:decoding_alone", work),
            Contender("rn50, shrunk to 256", "benchmarks.inputs:rn50", work | {"prepared": shrunk}),
        ]
        reads = work | {"count": 8 * options.images}
        reader = Contender("rn50's reader alone", "benchmarks.inputs:rn50_reader", reads)
        results = interleave([*plain, *antialiased, reader], options.rounds)
    for table in (plain, antialiased):
        rows = (row.name for row in table if row.name in results)
        show("Images a CPU-second", {r: [t.per_cpu_second for t in results[r]] for r in rows})
    show("Images a second", {reader.name: [t.per_second for t in results[reader.name]]})


def compare_step(options: argparse.Namespace) -> None:
    """Times ResNet-50's step on the CPU: rn50's, plain Flax's and torchvision's."""
    work = {"batch": options.batch, "size": options.size, "steps": 2, "precision": "float32"}
    ours = _CPU | allocator.HUGE_PAGES  # As its command line sets it.
    contenders = [
        Contender("rn50", "benchmarks.steps:rn50", work | {"tuning": str(tuning.CPU)}, env=ours),
        Contender("plain Flax", "benchmarks.steps:plain_flax", work, env=_CPU),
        Contender("torchvision", "benchmarks.steps:torchvision", work, options.torch_python, _CPU),
    ]
    _race(contenders, options)


def compare_airbench(options: argparse.Namespace) -> None:
    """Times `airbench94`'s step on the CPU, against the same model and update in PyTorch."""
    work = {"batch": 2000, "steps": 1}
    ours = work | {"size": 32, "precision": "float32", "tuning": "auto"}
    ours |= {"recipe": "airbench94", "classes": 10}
    peer = "benchmarks.steps:airbench_in_pytorch"
    contenders = [
        Contender("rn50", "benchmarks.steps:rn50", ours, env=_CPU | allocator.HUGE_PAGES),
        Contender("PyTorch", peer, work, options.torch_python, _CPU),
    ]
    _race(contenders, options)


def compare_timm(options: argparse.Namespace) -> None:
    """Times a model's forward pass on the CPU against timm's, and then its step with AdamW."""
    work = {"batch": options.batch, "size": options.size, "steps": 1, "network": options.model}
    step = work | {"precision": "float32", "tuning": "auto", "optimizer": "adamw"}
    for title, function, own in (("forward", "rn50_forward", work), ("step", "rn50", step)):
        peer = "benchmarks.steps:timm", work | {"train": title == "step"}, options.torch_python
        ours = f"benchmarks.steps:{function}", own, sys.executable, _CPU | allocator.HUGE_PAGES
        _race([Contender(f"rn50's {title}", *ours), Contender("timm's", *peer, _CPU)], options)


def _race(contenders: list[Contender], options: argparse.Namespace) -> None:
    wanted = [contender for contender in contenders if contender.name not in options.without]
    results = interleave(wanted, options.rounds, lead_in=True)
    show("Images a CPU-second", {k: [t.per_cpu_second for t in v] for k, v in results.items()})
    show("Images a second", {k: [t.per_second for t in v] for k, v in results.items()})


def compare_sizes(options: argparse.Namespace) -> None:
    """Times `finetune`'s step at each size. Exits 1 if one is over 15% slower than a larger one."""
    work = {"batch": options.batch, "precision": "float32", "network": "resnet18"}
    work |= {"tuning": str(tuning.CPU)}
    contenders = [
        Contender(
            f"{size} px",
            "benchmarks.steps:rn50",
            work | {"size": size, "steps": max(1, 224 // size)},
            env=_CPU | allocator.HUGE_PAGES,
        )
        for size in range(32, 225, 16)
    ]
    results = interleave(contenders, options.rounds, lead_in=True)
    speeds = {name: [timing.per_second for timing in own] for name, own in results.items()}
    show("Images a second", speeds)
    medians = {name: statistics.median(own) for name, own in speeds.items()}
    ratio, small, large = min(
        (medians[small] / medians[large], small, large)
        for small, large in itertools.combinations(medians, 2)
    )
    print(f"\nThe worst pair: {small} runs at {ratio:.2f}x the speed of {large}.")
    sys.exit(ratio < 0.85)


def compare_compiled(_: argparse.Namespace) -> None:
    """Prints what the step costs when compiled for H100s, also without each speed-up."""
    print(f"{'For 4 H100s':<32}{'MB an image':>12}{'kernels':>9}{'all-reduces':>13}{'GB':>7}")
    for name in ("plain Flax", "rn50", *(f"rn50 without {switch}" for switch in tuning.GPU.names)):
        runner = Runner(Contender(name, "benchmarks.compare:compiled", {"name": name}, env=_CPU))
        (moved, kernels, all_reduces, temporary), *_times = runner.ask()
        runner.close()
        print(
            f"{name:<32}{moved / 256e6:>12.1f}{kernels:>9}{all_reduces:>13}{temporary / 1e9:>7.2f}"
        )


def compiled(name: str) -> Callable[[], tuple[int, ...]]:
    """The contender that compiles that step: 256 images a device, at 224 px, in bfloat16."""
    if name != "plain Flax":
        environment.set_gpu_defaults(os.environ)
    import jax

    from benchmarks import plain_flax
    from rn50.cluster import cards
    from rn50.config import Config
    from rn50.diagnostics import compiler
    from rn50.parallel.layout import Layout

    card, config = cards.CARDS["h100"], Config()
    if name == "plain Flax":
        images = jax.ShapeDtypeStruct((256, 224, 224, 3), "bfloat16")
        batch = images, jax.ShapeDtypeStruct((256,), "int32")
        state = jax.eval_shape(plain_flax.initial_state)
        result = compiler.compile_for(card, 4, plain_flax.train_step, state, batch, donate=False)
    else:
        chosen = tuning.GPU._replace(**dict.fromkeys(name.split()[2:], False))
        update = update_of(config, 1000, 1_281_167, "bfloat16", chosen)
        result = compiler.compile_step(card, update, Layout.of(config, 1, 4))
    counts = result.launches(), result.launches("all-reduce")
    return lambda: (result.bytes_moved, *counts, result.temporary_bytes)


def main() -> None:
    """Runs the comparison that the command line names."""
    comparisons: dict[str, Any] = {
        "input": compare_input,
        "step": compare_step,
        "airbench": compare_airbench,
        "timm": compare_timm,
        "sizes": compare_sizes,
        "compiled": compare_compiled,
    }
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("what", choices=comparisons)
    parser.add_argument("--photos", type=Path, help="a folder of JPEG files, for input")
    parser.add_argument("--torch_python", default=sys.executable, help="one that has torchvision")
    parser.add_argument("--without", nargs="+", default=(), help="contenders for the step to skip")
    parser.add_argument("--model", default="vit_small_patch16_plain", help="to compare with timm")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--images", type=int, default=2048, help="in a round of input")
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--size", type=int, default=224)
    options = parser.parse_args()
    if options.what == "input" and not (options.photos and options.photos.is_dir()):
        parser.error("input needs --photos, a folder of JPEG files")
    comparisons[options.what](options)


if __name__ == "__main__":
    main()
