"""Which job a run folder belongs to, and how that job notices when it no longer does."""

import contextlib
import logging
import os
import socket
import time
import uuid
from typing import IO, Self

from rn50 import files, store
from rn50.buckets.stores import store_at
from rn50.errors import InputError, RunError
from rn50.store import Store
from rn50.supervision import job

_log = logging.getLogger(__name__)
_LOCK_FILE = ".lock"
_LOCK_SECONDS = 3  # A job that was just killed may hold it for a moment more.
_SHARING_SECONDS = 15  # For a network file system to show a new file on another host.
_SILENCE_SECONDS = 20  # A job that lives rewrites its status every 5.


class Lease:
    """A job's hold on a run folder.

    `named` is whatever has the folder's name. Once the folder is taken, `held` is pinned to it, so
    no write can land in another folder that has been given the name since. Once it is shared, it is
    fenced too, so no write can land after another job has taken it.
    """

    def __init__(self, named: Store) -> None:
        self.named = self.held = named
        self._is_taken = False
        self._lock: IO[bytes] | None = None
        self._mark: files.Json | None = None
        self._owner = b""  # `owner.json`, as it was when the folder was last found free.
        self._last_job: tuple[files.Json | None, files.Json | None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """Waits until all is stored, except after a crash."""
        with contextlib.closing(self.held):
            if kind is None:
                with store.naming_errors(RunError):
                    self.held.flush()
            elif issubclass(kind, RunError) and self.held.is_surely_held:
                with contextlib.suppress(OSError):
                    self.held.flush()

    def take(self) -> None:
        """Makes and locks the folder, or raises `InputError` if another job has it.

        The survivors of a job take it at once from their lost leader, which may only be frozen.
        """
        if self._mark:
            return
        if not self._is_taken:
            self.held, self._is_taken = self.named.create().pinned(), True
            self._owner = self.held.read(files.OWNER)
            if is_successor := self._ahead_of(self._owner) > 0:
                self._seize()
            self._take_lock()
            if is_successor:
                return
        self._owner, holder = self.held.read(files.OWNER), _holder(self.held)
        # NFS and Lustre may lock on each host apart.
        if not self._lock or (holder and not holder.endswith(f" on {socket.gethostname()})")):
            self._require_no_sign_of_life()

    def share(self) -> None:
        """Marks the folder as this job's, and checks that every host sees it. All must call it."""
        if job.is_leader():
            self.take()
            if not self._mark:
                self._seize()
            self.require_mark()
        mark = job.from_leader("mark", self._mark)
        if not job.is_leader():
            self.held = self._once_marked(mark)
        job.barrier("folder shared")
        job.log_to(self.named.path, mark)

    def require_own(self) -> None:
        """As `require_mark`, but it makes no request while uploads to a bucket succeed."""
        if not self.held.is_surely_held:
            self.require_mark()

    def require_mark(self) -> None:
        """In the leader, raises `RunError` if the folder has been moved, deleted or taken."""
        if not self._mark or files.bears(self.named, self._mark):
            return
        if files.bears(store_at(now := self.held.shown), self._mark):
            problem = f"was moved to {now}"
            remedy = f"Nothing is lost up to its last checkpoint: resume with --workdir={now}"
        elif other := _holder(self.named):
            problem = f"has been taken by another job{other}"
            remedy = "Give each job its own --workdir."
        else:
            problem = "was deleted, emptied or moved to other storage"
            remedy = (
                "If you have it elsewhere, resume with that as --workdir. Here it would start anew."
            )
        raise RunError(
            f"The run folder {self.named.path} {problem} while this job ran, so the job has "
            f"stopped. {remedy}"
        )

    def _take_lock(self) -> None:
        """A job that may regroup signs its lock, so that its survivors know whose they break."""
        if job.group.generation and (self._mark or self._ahead_of(self.held.read(_LOCK_FILE)) > 0):
            self.held.break_lock(_LOCK_FILE)
        try:
            self._lock = self.held.lock(_LOCK_FILE, _LOCK_SECONDS)
        except store.LockedError:
            raise self._in_use() from None
        if self._lock and job.launch.least:
            self._lock.truncate(0)
            self._lock.write(
                files.to_json(files.OWNER, {"holder": "", **job.group.signature}).encode()
            )
            self._lock.flush()

    def _ahead_of(self, owner: bytes) -> int:
        return job.group.ahead_of(files.parse(owner, self.named.path / files.OWNER) or {})

    def _seize(self) -> None:
        if self._ahead_of(self._owner) < 0:  # The job has gone on without this process.
            raise self._in_use()
        token = uuid.uuid4().hex
        mark: files.Json = {"holder": f"process {os.getpid()} on {job.launch.host}", "token": token}
        mark |= job.group.signature
        content = files.to_json(files.OWNER, mark)
        try:
            self.held = self.held.seize(token, files.OWNER, self._owner, content)
        except store.LockedError:
            raise self._in_use() from None
        self._mark = mark

    def _require_no_sign_of_life(self) -> None:
        """Stands in for a lock. Once the last job's files are known, any others mean a new job."""

        def signs() -> tuple[files.Json | None, files.Json | None]:
            return files.read_json(self.held, files.OWNER), files.read_json(self.held, files.STATUS)

        deadline, is_first_look = time.monotonic(), not self._last_job
        self._last_job = known = self._last_job or signs()
        if is_first_look and known[0] and _is_running(*known):
            _log.info(f"Waiting to see whether the last job in {self.named.path} still runs.")
            deadline += _SILENCE_SECONDS
        while signs() == known:
            if time.monotonic() >= deadline:
                return
            time.sleep(0.5)
        owner, status = self._last_job = signs()
        has_just_ended = is_first_look and owner == known[0] and not _is_running(owner, status)
        if not has_just_ended:
            raise self._in_use()

    def _once_marked(self, mark: files.Json) -> Store:
        deadline = time.monotonic() + _SHARING_SECONDS
        while time.monotonic() < deadline:
            self.named.refresh()
            try:
                if files.bears(self.named, mark) and files.bears(held := self.named.pinned(), mark):
                    return held.fenced(mark["token"])
            except OSError as error:
                if store.is_transient(error):
                    raise
            time.sleep(0.2)
        raise InputError(
            f"The run folder {self.named.path} is not the one that process 0 sees. "
            "Give every process the same --workdir, on a file system that all hosts share."
        )

    def _in_use(self) -> InputError:
        return InputError(
            f"{self.named.path} is in use by another job{_holder(self.held)}. "
            "Wait for it or stop it, or use another --workdir."
        )


def _is_running(owner: files.Json | None, status: files.Json | None) -> bool:
    """A new owner is running before it has said so."""
    token, said = (owner or {}).get("token"), status or {}
    return bool(said.get("state", "running") == "running" or said.get("token", token) != token)


def _holder(run: Store) -> str:
    owner = files.read_json(run, files.OWNER)
    return f" ({owner['holder']})" if owner else ""
