"""What a worker does before it imports its command, and with it JAX: all the quick refusals."""

import importlib
import sys
from typing import Any

from rn50 import config_file, store
from rn50.cli.options import Options
from rn50.cluster import allocator
from rn50.config import Config
from rn50.data import locating
from rn50.errors import InputError
from rn50.reporting import console
from rn50.resolve import resolve
from rn50.run_folder.own_code import OwnCode
from rn50.startup import environment
from rn50.startup.devices import assumed
from rn50.supervision import job


def work(options: Options) -> Any:
    """Checks the input, and then runs the command. Returns what that does."""
    arguments = _arguments_for(options)
    return importlib.import_module(f"rn50.commands.{options.command}").run(options, *arguments)


def _arguments_for(options: Options) -> tuple[Any, ...]:
    """What the command's `run` takes after its options."""
    is_one_dataset = len(options.paths) == 1 or (options.config_name and not options.paths)
    if options.command == "data" and not is_one_dataset:
        raise InputError("Give one path: rn50 data PATH. Quote it if it has spaces.")
    bad_settings: list[InputError] | None = [] if options.command == "doctor" else None
    config = _begin(options, bad_settings)
    options.check_outputs()
    match options.command:
        case "train":
            code = OwnCode(config_file.find(options.values.config))  # Before the user can edit it.
            devices = assumed(config) if options.values.dry_run else None
            keys, overwrite = options.overridden_keys, options.values.overwrite
            return resolve(config, keys, options.run_folder(), devices, overwrite), code
        case "bench":
            # The step is the same, but its gradient is then calm enough to be compared.
            config.model.zero_init_residual |= options.values.tune
            return (resolve(config),)
        case "embed" if options.paths:
            pass
        case "audit" | "data" | "embed" | "eval" | "prepare":
            locating.require_outside(locating.locate_files(config.data), *options.outputs.values())
        case "doctor":
            return config, bad_settings
    return (config,)


def _begin(options: Options, bad_settings: list[InputError] | None) -> Config:
    """Sets up the console, loads the config, and waits for the job's other processes."""
    allocator.reuse_buffers()
    console.set_up(sys.stderr if "json" in options.values and options.values.json else sys.stdout)
    name, overrides = options.config_name, options.overrides
    with environment.jax_on_the_side():
        if bad_settings is None:
            config = config_file.load(name, overrides, options.data_settings)
        else:
            config = config_file.load_what_works(name, overrides, bad_settings)
    job.timeouts = {key: getattr(config, key) for key in job.timeouts}
    store.retry_seconds = min(store.retry_seconds, config.stall_timeout / 4)
    job.phase("waiting for the other processes")
    job.meet()
    job.phase("starting")
    return config
