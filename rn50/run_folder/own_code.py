"""The user's code that a start runs, and its copy in the run folder, which rn50 never runs."""

import contextlib
import hashlib
import json
import subprocess
import sys
from pathlib import Path

from rn50 import files
from rn50.config import local_imports, redaction
from rn50.run_folder.saved import SavedRun
from rn50.store import Store, with_retries

_GIT_SECONDS = 5


class OwnCode:
    """A config file and the local modules that it imports. Make it as soon as they have run."""

    def __init__(self, config_file: Path | None = None) -> None:
        self._file = config_file
        self._contents: dict[str, bytes] = {}
        self._modes: dict[str, int] = {}  # A file that is private stays so in its copy.
        self._read_new_files()

    def edit_warning(self, saved: SavedRun) -> str | None:
        """A warning if the run last trained with other code. A new name alone is no change."""
        last: files.Json = next((s["code"] for s in reversed(saved.starts()) if "code" in s), {})
        if not saved.steps or not last.keys() >= {"files", "folder"}:
            return None
        self._read_new_files()
        before = last["files"].values()
        if not (edited := [name for name, own in self._digests().items() if own not in before]):
            return None
        return (
            f"{', '.join(edited)} {'has' if len(edited) == 1 else 'have'} changed since this run "
            f"last trained, with the code in {saved.store.path / last['folder']}. To train with "
            "the new code from step 0, use another --workdir."
        )

    def keep(self, run: Store) -> files.Json:
        """Copies the files into the run folder. Returns what the start's row is to say of them."""
        self._read_new_files()
        facts: files.Json = {"command": redaction.command(sys.argv), "commit": self._commit()}
        if not self._contents:
            return facts
        digests = self._digests()
        # Named by its content, so that no other version can replace it.
        folder = f"{files.CODE}/{_digest(json.dumps(digests, sort_keys=True).encode())}"
        for name, content in self._contents.items():
            parent, _, file = f"{folder}/{name}".rpartition("/")
            (run / parent).create().write(file, content, self._modes[name])
        return facts | {"code": {"folder": folder, "files": digests}}

    def _read_new_files(self) -> None:
        """A function may import a local module only when it is first traced."""
        if not self._file:
            return
        found = local_imports.used()
        if self._file.suffix != ".json":
            found = {self._file.name: self._file} | found
        for name, path in found.items():
            with contextlib.suppress(FileNotFoundError):  # The run needs it no longer.
                if name not in self._contents:
                    self._modes[name] = with_retries(path.stat).st_mode & 0o777
                    self._contents[name] = with_retries(path.read_bytes)

    def _digests(self) -> dict[str, str]:
        return {name: _digest(content) for name, content in self._contents.items()}

    def _commit(self) -> str | None:
        """That of the git repository which the code lies in, if there is one."""
        for folder in [self._file.parent, *local_imports.folders] if self._file else ():
            command = "git", "-C", str(folder), "rev-parse", "--verify", "HEAD"
            with contextlib.suppress(OSError, subprocess.SubprocessError):
                git = subprocess.run(command, capture_output=True, timeout=_GIT_SECONDS, check=True)
                return git.stdout.decode().strip()
        return None


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]
