"""A sandbox's folder, which is all that its commands, its supervisor and its users share."""

import fcntl
import os
import shutil
from pathlib import Path

from msgspec import Struct

from gpulease_sandbox.errors import SandboxError


class Folder(Struct, frozen=True):
    """Where a sandbox keeps its files, and the lock that says that it runs."""

    root: Path

    @property
    def kubeconfig(self) -> Path:
        return self.root / "kubeconfig"

    @property
    def state(self) -> Path:
        return self.root / "state.json"

    @property
    def bin(self) -> Path:
        return self.root / "bin"

    @property
    def logs(self) -> Path:
        return self.root / "logs"

    @property
    def private(self) -> Path:
        """Keys, configuration and etcd's data and socket. Every part runs with this as its working folder."""
        return self.root / "private"

    @property
    def parts(self) -> Path:
        return self.private / "parts"

    @property
    def lock(self) -> Path:
        """Marks the folder as a sandbox's. It is locked for as long as the supervisor lives, and holds its pid."""
        return self.root / "sandbox.lock"

    def log(self, part: str) -> Path:
        return self.logs / f"{part}.log"

    def log_tail(self, part: str, lines: int = 15) -> str:
        try:
            with self.log(part).open("rb") as log:
                log.seek(max(0, log.seek(0, os.SEEK_END) - 16384))
                tail = log.read().decode(errors="replace").splitlines()[-lines:]
        except FileNotFoundError:
            return f"{part} has written no log."
        return "\n".join([f"The end of {self.log(part)}:", *(f"  {line[:400]}" for line in tail)])

    def claim(self) -> int:
        """Empty the folder of an earlier sandbox, and return the locked file descriptor."""
        if not self.lock.exists() and (foreign := [path for path in self._contents() if os.path.lexists(path)]):
            raise SandboxError(f"{foreign[0]} exists and is not a sandbox's; choose another --dir")
        try:
            self.root.mkdir(parents=True, exist_ok=True)
            lock = os.open(self.lock, os.O_RDWR | os.O_CREAT, 0o600)
        except OSError as error:
            raise SandboxError(f"cannot use {self.root} ({error.strerror}); choose another --dir") from error
        if not _try_lock(lock):
            os.close(lock)
            raise SandboxError(f"a sandbox is running in {self.root}; stop it with `gpulease sandbox down --dir` first")
        os.ftruncate(lock, 0)
        self.clear(keep_logs=False)
        self.private.mkdir(mode=0o700)
        for folder in (self.parts, self.bin, self.logs):
            folder.mkdir()
        return lock

    def in_use(self) -> bool:
        try:
            with self.lock.open() as lock:
                return not _try_lock(lock.fileno())
        except (FileNotFoundError, NotADirectoryError):
            return False

    def clear(self, *, keep_logs: bool) -> None:
        for path in self._contents():
            if path.is_dir() and not path.is_symlink():
                if not (keep_logs and path == self.logs):
                    shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)

    def _contents(self) -> tuple[Path, ...]:
        return self.kubeconfig, self.state, self.bin, self.logs, self.private


def write_whole(path: Path, text: str) -> None:
    """Readers see the old text or the new, and only the owner may read: several of these files hold a token."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    draft.touch(mode=0o600)
    draft.write_text(text)
    draft.replace(path)


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
