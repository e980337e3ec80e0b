"""Failures that are reported as one plain message, each with its exit code."""

HOW_TO_RESUME = "Run the same command to resume."


class RunError(Exception):
    """The run cannot go on, for a known reason that the message gives."""

    state = "failed"
    exit_code = 1


class InputError(RunError):
    """Bad input or set-up. The message says what, where, and what to do."""

    exit_code = 2


class StoppedError(RunError):
    """The run was asked to stop, and the same command will resume."""

    state = "stopped"
    exit_code = 75


class StorageError(StoppedError):
    """Storage has failed for longer than rn50 retries, in a way that may pass."""

    state = "interrupted"
