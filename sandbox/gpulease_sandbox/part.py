"""One process of a sandbox, as a file that tells the supervisor to keep it running."""

import json
import random
import socket
from pathlib import Path

from msgspec import Struct
from msgspec.structs import asdict

from gpulease_sandbox.errors import SandboxError
from gpulease_sandbox.folder import write_whole

LOOPBACK = "127.0.0.1"

_claims: list[socket.socket] = []


class Part(Struct, frozen=True):
    """A command line that the supervisor runs."""

    name: str
    argv: list[str]
    ready: str = ""  # a URL that answers 200 once the part is ready
    url: str = ""  # where it serves, if anyone outside should call it
    env: dict[str, str] = {}
    sockets: list[str] = []  # files that it listens on, and leaves behind if it is killed
    wanted: bool = True  # if not, it is not started, nor started again

    @classmethod
    def load(cls, folder: Path, name: str) -> "Part":
        return cls(**json.loads((folder / f"{name}.json").read_text()))

    def save(self, folder: Path) -> None:
        write_whole(folder / f"{self.name}.json", json.dumps(asdict(self), indent=2))


def free_port() -> int:
    """Picks a port below the kernel's range for outgoing connections, so that none takes it during a restart."""
    for port in random.SystemRandom().sample(range(10000, 30000), 200):
        # An abstract socket, open while this process lives, tells sandboxes that start side by side who has which port.
        claim = socket.socket(socket.AF_UNIX)
        try:
            claim.bind(f"\0gpulease-port-{port}")
            with socket.socket() as probe:
                probe.bind((LOOPBACK, port))
        except OSError:
            claim.close()
            continue
        _claims.append(claim)
        return port
    raise SandboxError(f"cannot open a port on {LOOPBACK}; check that the loopback interface is up")
