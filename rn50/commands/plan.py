"""Compiles a config's real step for a GPU, on a machine that needs none.

rn50 plan --config=rn50_4gpu --gpu=h100 [--config.devices=N] [--hosts=N] [--cores=N] [--json]
"""

import functools
import json
import logging
import os
from collections.abc import Sequence

from rn50 import files
from rn50.cluster import cuda, xla_flags
from rn50.cluster.devices import Devices
from rn50.cluster.launch import Launch
from rn50.cluster.outcome import Outcome
from rn50.cluster.peers import Peers
from rn50.cluster.supervisor import supervise
from rn50.commands.options import Options
from rn50.errors import InputError
from rn50.planning.cards import CARDS

_log = logging.getLogger(__name__)

_CORES_A_GPU = 16
_IMAGENET_VALIDATION, _USUAL_SIDE = 50_000, 256


def main(arguments: Sequence[str]) -> None:
    options = Options(__doc__)
    options.text("gpu", "NAME", f"The card: {', '.join(CARDS)}. By default, h100.", "h100")
    options.number("hosts", "How many hosts, each with the config's devices.", 1, least=1)
    options.number("cores", f"Each host's CPU cores. By default, {_CORES_A_GPU} a GPU.", least=1)
    options.switch("json", "Prints the plan as JSON, and nothing else.")
    values = options.parse(arguments)
    if values.gpu.lower() not in CARDS:
        raise InputError(f"There is no plan for --gpu={values.gpu}. Use {', '.join(CARDS)}.")
    supervise(functools.partial(_plan, options), Launch())


def _plan(options: Options, peers: Peers) -> Outcome:
    from rn50.commands import datasets, job  # The supervisor needs neither.
    from rn50.training.layout import Layout

    values, card = options.values, CARDS[options.values.gpu.lower()]
    config = job.begin(options, peers, values.json)
    layout = Layout.of(config, values.hosts, config.devices or 1)
    if not cuda.jax_has_cuda():
        raise InputError(
            "Planning needs XLA's GPU compiler, though no GPU. Install it with "
            "`make setup CUDA=1` or `pip install 'jax[cuda12]'` (about 6 GB)."
        )
    try:
        dataset = datasets.Dataset.for_training(config, datasets.locate(config.data), peers)
    except InputError as error:
        dataset = datasets.Dataset(config, None)
        _log.info(f"{str(error).splitlines()[0]}\nThe plan takes ImageNet's sizes instead.")
    data = dataset.describe()
    if dataset.index is None:
        side = _USUAL_SIDE if config.data.decoded_max_size else None
        data |= {"validation": _IMAGENET_VALIDATION, "decoded_side": side}

    from rn50.cluster import runtime
    from rn50.models import tuning
    from rn50.planning import plan
    from rn50.training.recipe import Recipe

    precision = config.precision.replace("auto", cuda.best_precision(card.capability[0]))
    xla_flags.set_gpu_defaults(os.environ)
    runtime.start(Devices("cpu", (0,), card.title, precision), cached=False)
    chosen = tuning.choose(config.model.tuning, "gpu")
    recipe = Recipe.from_config(config, len(data["classes"]), data["train"], precision, chosen)
    peers.phase("compiling", compiling=True)
    _log.info(f"Compiling {config.model.name} for {layout.devices} x {card.title}.")
    cores = values.cores or _CORES_A_GPU * layout.local_devices
    result = plan.make(card, recipe, layout, cores, data)
    print(json.dumps(result) if values.json else _describe(result))
    return Outcome("finished")


def _describe(plan: files.Json) -> str:
    guess = plan["estimates"]
    verdict = "It fits." if plan["fits"] else "It does not fit: lower device_batch_limit."
    lines = [
        f"\nCompiled, for {plan['images_per_device']} images a device in {plan['precision']}",
        f"  Peak memory   {plan['peak_memory_bytes'] / 1e9:.2f} GB of "
        f"{plan['usable_memory_bytes'] / 1e9:.1f} GB usable. {verdict}",
        f"  Bytes moved   {plan['bytes_per_image'] / 1e6:,.1f} MB an image",
        f"  Kernels       {plan['kernels']:,}, of which {plan['all_reduces']} are all-reduces",
        f"\nEstimated, not measured, with {guess['cores']} cores on each host",
        f"  {'Size':>6}  {'From':<10}{'Steps':>8}{'GPU images/s':>14}{'Input images/s':>16}"
        f"  {'Limit':<6}{'Minutes':>8}",
        *(
            f"  {row['size']:>3} px  {row['source']:<10}{row['steps']:>8,}"
            f"{row['gpu_images_per_second']:>14,.0f}{row['input_images_per_second']:>16,.0f}"
            f"  {row['limit'].replace('gpu', 'GPU'):<6}{row['minutes']:>8,.1f}"
            for row in guess["stages"]
        ),
        f"  {'Waiting for compiling':<64}{guess['compiling_minutes']:>8,.1f}",
        f"  {'Evaluating':<64}{guess['evaluating_minutes']:>8,.1f}",
        f"  {'Whole run':<64}{guess['minutes']:>8,.1f}",
        f"  Input needs   {guess['input_cores']} CPU cores in all, never to be the limit",
        "  Scaling, at the last size and the same batch for each GPU:",
        *(
            f"  {row['devices']:>8,} GPUs {row['images_per_second']:>12,.0f} images/s "
            f"{row['efficiency']:>6.1%}"
            for row in guess["scaling"]
        ),
        "\nThe estimates assume:",
        *(f"  - {assumption}" for assumption in guess["assumptions"]),
    ]
    return "\n".join(lines)
