"""Writes weights as a safetensors file that torchvision's and timm's ResNets load strictly.

rn50 export --weights=W --output=FILE.safetensors
"""

import functools
import logging
from collections.abc import Sequence

from rn50.cluster.launch import Launch
from rn50.cluster.outcome import Outcome
from rn50.cluster.peers import Peers
from rn50.cluster.supervisor import supervise
from rn50.commands import outputs
from rn50.commands.options import Options

_log = logging.getLogger(__name__)


def main(arguments: Sequence[str]) -> None:
    options = Options(__doc__, takes_config=False)
    options.add_weights_flag()
    options.text("output", "FILE.safetensors", "The file to write.")
    options.parse(arguments)
    options.require("weights", "output")
    outputs.checked(options.values.output, ".safetensors")
    supervise(functools.partial(_export, options), Launch())


def _export(options: Options, peers: Peers) -> Outcome:
    from rn50.commands import job  # The supervisor needs none of these.

    job.begin(options, peers)
    from rn50.cluster import runtime
    from rn50.weights import loading, tensor_files

    runtime.keep_off_gpus()
    peers.phase("loading the weights", compiling=True)
    weights = loading.load(options.values.weights)
    output = outputs.checked(options.values.output, ".safetensors")
    outputs.write(output, tensor_files.serialized(weights))
    network, count = weights.settings["model.name"], len(weights.classes)
    _log.info(
        f"Wrote {weights.origin} to {output}. In PyTorch:\n"
        f"  model = torchvision.models.{network}(num_classes={count})\n"
        f"  model.load_state_dict(safetensors.torch.load_file({str(output)!r}))"
    )
    return Outcome("finished")
