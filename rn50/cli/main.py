"""`rn50 COMMAND`. It imports little, so that help and bad flags are answered at once."""

import difflib
import importlib
import os
import sys
from collections.abc import Sequence
from typing import Any

from rn50 import crashes, paths, text
from rn50.cli.commands import COMMANDS, options_of
from rn50.cli.options import Options
from rn50.cluster import allocator
from rn50.errors import InputError, RunError
from rn50.startup import environment
from rn50.supervision import lifecycle
from rn50.version import VERSION

_PURPOSE = "A data-parallel JAX trainer for ResNet-50 on ImageNet."


def main(*command: str) -> None:
    """The program's entry. `command` goes before the arguments that the user typed."""
    _open_closed_streams()
    allocator.restart_with_huge_pages()
    run([*command, *sys.argv[1:]])


def run(arguments: Sequence[str]) -> None:
    """Runs the command that `arguments` name. A `RunError` becomes a message and an exit code."""
    command, *rest = arguments or ["--help"]
    environment.set_defaults()
    try:
        if command in ("-h", "--help", "help"):
            print(_usage())
        elif command == "--version":
            print(f"rn50 {VERSION}")
        elif command in COMMANDS:
            options = options_of(command)
            options.parse(rest)
            _start(options, rest)
        else:
            near = difflib.get_close_matches(command, COMMANDS, n=1)
            hint = f"Did you mean {near[0]}?" if near else f"Use one of {', '.join(COMMANDS)}."
            raise InputError(f"Unknown command {command}. {hint}")
    except RunError as error:
        print(text.printable(str(error)), file=sys.stderr)
        sys.exit(error.exit_code)


def _start(options: Options, arguments: Sequence[str]) -> None:
    """Only the worker imports the code that does the work, so that its supervisor stays small."""

    def imported(module: str) -> Any:
        paths.import_own_input_pipeline()
        return importlib.import_module(module)

    if options.command == "report":  # It is quick and uses no device, so it needs no supervisor.
        imported("rn50.commands.report").run(options)
    else:
        crashes.keep_record(paths.cache_dir("crashes"))
        again = [sys.executable, "-m", "rn50", options.command, *arguments]
        lifecycle.supervise(
            lambda: imported("rn50.cli.worker").work(options),
            options.launch(),
            options.shared_folders(),
            again,
        )


def _open_closed_streams() -> None:
    """Gives each closed standard stream the null device, or the next file opened would be it."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
        name, mode = (("stdin", "r"), ("stdout", "w"), ("stderr", "w"))[descriptor]
        setattr(sys, name, os.fdopen(descriptor, mode, closefd=False))
    os.close(descriptor)


def _usage() -> str:
    commands = "\n".join(f"  {name:<8} {own.purpose}" for name, own in COMMANDS.items())
    return f"{_PURPOSE}\n\n{commands}\n\nrn50 COMMAND --help shows a command's flags."
