"""Scores weights on a dataset's validation split, or on all of a path that has only one split.

  rn50 eval --weights=W --data=PATH [--per_class] [--json] [--config.KEY=VALUE ...]

The network and the preprocessing come with the weights. Classes are matched by name.
"""

import functools
from collections.abc import Sequence

from rn50.cluster.outcome import Outcome
from rn50.cluster.peers import Peers
from rn50.cluster.supervisor import supervise
from rn50.commands.options import Options


def main(arguments: Sequence[str]) -> None:
    options = Options(__doc__, config_is_optional=True)
    options.add_weights_flag()
    options.text("data", "PATH", "What data.path takes.")
    options.add_validation_flags()
    options.switch("per_class", "Also gives each class's accuracy.")
    options.switch("json", "Prints the result as JSON, and nothing else.")
    options.add_launch_flags()
    options.parse(arguments)
    options.require("weights", "data")
    supervise(functools.partial(_eval, options), options.launch())


def _eval(options: Options, peers: Peers) -> Outcome:
    from rn50.commands import datasets, job  # The supervisor needs none of these.

    values = options.values
    config = job.begin(options, peers, values.json)
    options.choose_data(config.data, values.data)
    source = datasets.locate_files(config.data)
    weights = job.load_weights(options, config, peers)

    from rn50.commands import scoring

    result = scoring.score(weights, config, source, peers)
    if peers.is_leader:
        scoring.show(result, values.per_class, values.json)
    peers.barrier("reported")
    return Outcome("finished")
