"""`rn50 COMMAND`. It imports little, so that help and bad flags are answered at once."""

import difflib
import importlib
import os
import sys
from collections.abc import Sequence

import rn50
from rn50 import text
from rn50.cluster import allocator
from rn50.errors import InputError, RunError

_COMMANDS = {
    "train": "train a model, or carry on with a run",
    "data": "say what a dataset holds, and find its bad files",
    "prepare": "write any dataset as a TFDS dataset, downscaled if you like",
    "eval": "score weights on a dataset",
    "predict": "say what is in images",
    "export": "write weights for torchvision and timm",
    "report": "write an HTML page about one run, or several",
    "doctor": "check that this machine or cluster is fit to train",
    "plan": "compile a config for a GPU without one: memory, and estimated speed",
    "bench": "measure the input, the step and the all-reduce here",
}

_ENVIRONMENT = {
    "NO_GCE_CHECK": "true",  # These two keep TensorFlow and JAX off cloud metadata servers.
    "TPU_SKIP_MDS_QUERY": "1",
    "TF_ENABLE_ONEDNN_OPTS": "0",
    "TF_CPP_MIN_LOG_LEVEL": "1",
}


def main(*command: str) -> None:
    """The program's entry. `command` goes before the arguments that the user typed."""
    allocator.restart_with_huge_pages()
    run([*command, *sys.argv[1:]])


def run(arguments: Sequence[str]) -> None:
    command, *rest = arguments or ["--help"]
    set_environment()
    try:
        if command in ("-h", "--help", "help"):
            print(_usage())
        elif command == "--version":
            print(f"rn50 {rn50.__version__}")
        elif command in _COMMANDS:
            importlib.import_module(f"rn50.commands.{command}").main(rest)
        else:
            near = difflib.get_close_matches(command, _COMMANDS, n=1)
            hint = f"Did you mean {near[0]}?" if near else f"Use one of {', '.join(_COMMANDS)}."
            raise InputError(f"rn50 has no command {command}. {hint}")
    except RunError as error:
        print(text.printable(str(error)), file=sys.stderr)
        sys.exit(error.exit_code)


def set_environment() -> None:
    for name, value in _ENVIRONMENT.items():
        os.environ.setdefault(name, value)


def _usage() -> str:
    commands = "\n".join(f"  {name:<8} {purpose}" for name, purpose in _COMMANDS.items())
    return f"{rn50.__doc__}\n\n{commands}\n\nrn50 COMMAND --help shows a command's flags."
