"""How supervisors prove to each other that they belong to one job, before any message is read.

Each side answers the other's random challenge with an HMAC of the job's secret. The secret is
`RN50_JOB_SECRET`, or else process 0 makes one and leaves it in a shared folder until all have come.
"""

import asyncio
import contextlib
import hmac
import os
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence

from rn50.errors import InputError
from rn50.store import Store, naming_errors
from rn50.supervision.messages import MAX_MESSAGE_BYTES, Channel

VARIABLE = "RN50_JOB_SECRET"

_BYTES, _PROOF_BYTES = 16, 32
_CONNECT_SECONDS, _PROOF_SECONDS, _CLEANING_SECONDS = 5, 120, 5


class UnprovenError(ConnectionError):
    """One side has not shown that it knows the secret."""


class Secret:
    """The secret of the `job` that a launcher names. Without a `value`, it lies in `folders`."""

    def __init__(self, folders: Sequence[Store], job: str = "", value: str | None = None) -> None:
        self.folders, self.value = folders, value or os.environ.get(VARIABLE)
        self.refusals = 0  # Of callers that could not prove themselves.
        self._job, self._name = job, secrets.token_bytes(_BYTES)

    @property
    def remedy(self) -> str:
        """What to do about a process of the job's own that was refused."""
        return (
            f"Check that every host has the same rn50 and sees {self.folders[0].path}, or give "
            f"them all the same {VARIABLE}. Give each job its own port."
        )

    @contextlib.asynccontextmanager
    async def published(self) -> AsyncIterator[None]:
        """For process 0: makes a secret if there is none, for the others to read in the block."""
        if self.value:
            yield
            return
        value, stack = secrets.token_hex(_BYTES), contextlib.ExitStack()
        await asyncio.to_thread(self._write, value, stack)
        self.value = value
        try:
            yield
        finally:
            removal = asyncio.get_running_loop().run_in_executor(None, stack.close)
            await asyncio.wait([removal], timeout=_CLEANING_SECONDS)

    async def listen(
        self, host: str, port: int, purpose: str, serve: Callable[[Channel], Awaitable[object]]
    ) -> asyncio.Server:
        """Has `serve` handle each caller that proves itself. Raises `OSError` for a taken port."""

        async def admit(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            # asyncio would print a cancellation as an error.
            gone = contextlib.suppress(OSError, EOFError, asyncio.CancelledError)
            with gone, contextlib.closing(writer):
                if await asyncio.wait_for(self._challenge(reader, writer, purpose), _PROOF_SECONDS):
                    await serve(Channel(reader, writer))

        return await asyncio.start_server(admit, host, port, limit=MAX_MESSAGE_BYTES, backlog=1024)

    async def call(self, host: str, port: int, purpose: str) -> Channel:
        """Connects to another of the job's supervisors. Raises `OSError` if there is none."""
        opening = asyncio.open_connection(host, port, limit=MAX_MESSAGE_BYTES)
        reader, writer = await asyncio.wait_for(opening, _CONNECT_SECONDS)
        with contextlib.ExitStack() as stack:
            stack.callback(writer.close)
            try:
                name, theirs = [await reader.readexactly(_BYTES) for _ in range(2)]
                value = self.value or await asyncio.to_thread(self._read, name)
                both = theirs + (ours := secrets.token_bytes(_BYTES))
                writer.write(ours + self._proof(value, f"caller {purpose}", both))
                proof = await reader.readexactly(_PROOF_BYTES)
            except EOFError:
                raise UnprovenError from None
            if not (value and hmac.compare_digest(proof, self._proof(value, purpose, both))):
                raise UnprovenError
            stack.pop_all()
        self.value = value
        return Channel(reader, writer)

    async def _challenge(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, purpose: str
    ) -> bool:
        while not self.value:  # The port is opened first, so that a job without it stores nothing.
            await asyncio.sleep(0.05)
        writer.write(self._name + (ours := secrets.token_bytes(_BYTES)))
        both, proof = (
            ours + await reader.readexactly(_BYTES),
            await reader.readexactly(_PROOF_BYTES),
        )
        if not hmac.compare_digest(proof, self._proof(self.value, f"caller {purpose}", both)):
            self.refusals += 1
            return False
        writer.write(self._proof(self.value, purpose, both))
        return True

    def _proof(self, value: str, role: str, challenges: bytes) -> bytes:
        return hmac.digest(
            os.fsencode(value), challenges + f"{role} {self._job}".encode(), "sha256"
        )

    def _write(self, value: str, stack: contextlib.ExitStack) -> None:
        """Only the last of the folders has to take it."""
        for folder in self.folders:
            is_needed = folder is self.folders[-1]
            with (
                naming_errors(InputError, folder.path)
                if is_needed
                else contextlib.suppress(OSError)
            ):
                stack.enter_context(folder.holding(_file(self._name), value))

    def _read(self, name: bytes) -> str:
        for folder in self.folders:
            folder.refresh()
            with contextlib.suppress(PermissionError):  # It is another user's.
                if found := folder.read(_file(name)):
                    return found.decode(errors="replace")
        return ""


def _file(name: bytes) -> str:
    return f".secret-{name.hex()}"
