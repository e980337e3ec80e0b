"""`rn50 plan`: prints what a config's step would cost on a GPU that this machine need not have."""

import json

from rn50 import files
from rn50.cli.commands import CORES_A_GPU
from rn50.cli.options import Options
from rn50.cluster.cards import CARDS
from rn50.config import Config
from rn50.diagnostics.plan import plan


def run(options: Options, config: Config) -> None:
    """Makes the plan, and prints it."""
    values = options.values
    cores = values.cores or CORES_A_GPU * (config.devices or 1)
    result = plan(config, CARDS[values.gpu], values.hosts, cores)
    print(json.dumps(result) if values.json else _describe(result))


def _describe(plan: files.Json) -> str:
    guess = plan["estimates"]
    remedy = "use more devices, or stream" if plan["resident"] else "lower device_batch_limit"
    verdict = "It fits." if plan["fits"] else f"It does not fit: {remedy}."
    lines = [
        f"\nCompiled, for {plan['images_per_device']} images a device in {plan['precision']}",
        f"  Peak memory   {plan['peak_memory_bytes'] / 1e9:.2f} GB of "
        f"{plan['usable_memory_bytes'] / 1e9:.1f} GB usable. {verdict}",
        *map(_describe_resident, filter(None, [plan["resident"]])),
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


def _describe_resident(resident: files.Json) -> str:
    held = (
        f"  Resident      {resident['train_bytes'] / 1e9:.2f} GB of that for training images, and "
        f"{resident['validation_bytes'] / 1e9:.2f} GB for validation"
    )
    if resident["shards"] == 1:
        return held
    return (
        f"{held}\n  Exchanged     {resident['exchanged_bytes_per_step'] / 1e6:,.1f} MB of crops a "
        f"step from each of {resident['shards']} shards, at the largest resident size"
    )
