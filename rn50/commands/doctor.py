"""Checks that this machine, or under srun this cluster, is fit to train. It writes nothing.

  rn50 doctor [--config=rn50_4gpu] [--json]

With a config it also checks the data and the run folder. It exits 2 if it finds an error.
"""

import functools
from collections.abc import Sequence

from rn50.cluster.outcome import Outcome
from rn50.cluster.peers import Peers
from rn50.cluster.supervisor import supervise
from rn50.commands.options import Options


def main(arguments: Sequence[str]) -> None:
    options = Options(__doc__, config_is_optional=True)
    options.add_workdir_flag()
    options.switch("json", "Prints the findings as JSON, and nothing else.")
    options.add_launch_flags()
    options.parse(arguments)
    supervise(functools.partial(_doctor, options), options.launch())


def _doctor(options: Options, peers: Peers) -> Outcome:
    from rn50.commands import examination, job  # The supervisor needs neither.

    config = job.begin(options, peers, options.values.json)
    folder = options.run_folder() if options.values.config or options.values.workdir else None
    with_data = bool(options.values.config) or config.data.path != type(config)().data.path
    findings = examination.examine(config, folder, with_data, peers)
    return examination.report(findings, options.values.json, peers)
