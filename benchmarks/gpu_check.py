"""For whoever has a GPU: is rn50's step right there, and is each tuning worth having?

    python benchmarks/gpu_check.py

It needs only JAX, Flax, Optax and NumPy, and also times torchvision if that is installed. The most
important figures come first, and each is printed as soon as it is known. It ends within
`--minutes`, and names what it had no time for. It exits 1 if the check fails, or a row crashes.
"""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks.harness import FAILED, OUT_OF_TIME, Contender, Runner, UnavailableError
from rn50.cluster.cuda import best_precision
from rn50.config import tuning
from rn50.startup import environment

_CHECK = "gradients against float32"
LIMITS = {"loss_error": 0.02, "gradient_error": 0.2, "worst_layer_error": 0.7}
_MOSAICS_SMALLEST = 88
_DESCRIBE = """
import jax
device = jax.devices()[0]
print(getattr(device, "compute_capability", 0), device.device_kind, "with JAX", jax.__version__)
"""


def contenders(options: argparse.Namespace, device: str) -> list[Contender]:
    """The rows of the check, the most telling first."""
    shape = {"batch": options.batch, "size": options.size, "steps": options.steps}
    work = shape | {"precision": options.precision}
    small = {"size": min(options.size, _MOSAICS_SMALLEST)}
    flags = dict(os.environ)
    environment.set_gpu_defaults(flags)
    two_groups = {
        "batch": min(options.batch, 64),
        "size": options.size,
        "precision": options.precision,
    }
    torch = work | {"device": device}

    def ours(name: str, chosen: tuning.Tuning = tuning.GPU, **changes: object) -> Contender:
        arguments = work | {"tuning": str(chosen)} | changes
        return Contender(name, "benchmarks.steps:rn50", arguments, env=flags)

    return [
        ours("rn50"),
        Contender(_CHECK, "benchmarks.steps:rn50_gradients", two_groups, env=flags),
        Contender("torchvision", "benchmarks.steps:torchvision", torch),
        ours(
            f"mosaic, {small['size']} px, from squares", recipe="mosaic", decoded_side=256, **small
        ),
        Contender("its cropping alone", "benchmarks.steps:rn50_crop", shape | small, env=flags),
        Contender("plain Flax", "benchmarks.steps:plain_flax", work),
        *(ours(f"without {n}", tuning.GPU._replace(**{n: False})) for n in tuning.GPU.names),
        Contender("torch.compile", "benchmarks.steps:torchvision", torch | {"compiled": True}),
    ]


def precision_for(capability: str) -> str:
    """The 16-bit type that a card of that compute capability has. "0" stands for a CPU."""
    return best_precision(int(float(capability))) if float(capability) else "bfloat16"


def measure(contender: Contender, deadline: float, speeds: dict[str, float]) -> tuple[str, bool]:
    """What to print, and whether it passed. One runs at a time, to have the GPU's memory."""
    if time.monotonic() > deadline:
        raise UnavailableError(OUT_OF_TIME)
    with contextlib.closing(Runner(contender)) as runner:
        first, *_ = runner.ask(deadline - time.monotonic())
        if contender.name == _CHECK:
            passed = all(first[key] <= limit for key, limit in LIMITS.items())
            found = ", ".join(f"{key} {first[key]:.3g} (limit {LIMITS[key]})" for key in LIMITS)
            return f"{'passed' if passed else 'FAILED'}: {found}", passed
        rates = [runner.time_round(deadline - time.monotonic()).per_second for _ in range(3)]
    speeds[contender.name] = median = statistics.median(rates)
    is_peer = "rn50" in speeds and not contender.name.startswith(("rn50", "mosaic", "its"))
    ratio = f", rn50 is {speeds['rn50'] / median:.2f}x" if is_peer else ""
    return f"{median:,.1f} images/s ({min(rates):,.1f} to {max(rates):,.1f}){ratio}", True


def main() -> None:
    """Measures and prints each row that there is time for."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--batch", type=int, default=256, help="up to 32, or a multiple of 32")
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--steps", type=int, default=15, help="in each of three rounds")
    parser.add_argument("--precision", choices=["bfloat16", "float16"], help="else by the card")
    parser.add_argument("--minutes", type=float, default=7.8)
    parser.add_argument("--only", nargs="+", default=[""], help="the rows that hold these words")
    options = parser.parse_args()
    deadline = time.monotonic() + 60 * options.minutes

    found = subprocess.check_output([sys.executable, "-c", _DESCRIBE], text=True, timeout=120)
    capability, _, hardware = found.strip().partition(" ")
    device = "cpu" if hardware.startswith("cpu") else "cuda"
    if device == "cpu" and options.batch == parser.get_default("batch"):
        parser.error("JAX finds no GPU. Install jax[cuda12], or try it on the CPU with --batch=8")
    options.precision = options.precision or precision_for(capability)
    print(f"{hardware}, in {options.precision}", flush=True)
    speeds: dict[str, float] = {}
    all_passed = True
    with tempfile.TemporaryDirectory() as cache:
        os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", cache)  # They share cuDNN's autotuning.
        for contender in contenders(options, device):
            if not any(word in contender.name for word in options.only):
                continue
            try:
                text, passed = measure(contender, deadline, speeds)
            except UnavailableError as error:
                text = f"left out: {error}"
                passed = str(error) != FAILED and contender.name not in ("rn50", _CHECK)
            all_passed &= passed
            print(f"{contender.name:<30}{text}", flush=True)
    sys.exit(0 if all_passed else 1)


if __name__ == "__main__":
    main()
