"""Where one FreeRide set-up keeps its sockets, pages and logs."""

import contextlib
import hashlib
import os
import re
import stat
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from freeride.errors import FreeRideError

SHARED_MEMORY = Path("/dev/shm")
# In memory, short enough for a socket's 107 bytes, and with nothing that would split LD_PRELOAD.
_FIT_FOR_LIVE_FILES = re.compile(r"/dev/shm/[\w./-]{1,72}", re.ASCII)


@dataclass(frozen=True)
class Paths:
    home: Path
    state: Path
    # Sockets and pages. A GPU can only map a page that lies in memory, and a page on a disk could
    # stall the trainer that writes to it.
    live: Path

    @classmethod
    def from_environment(cls, environment: Mapping[str, str] = os.environ) -> "Paths":
        if explicit := environment.get("FREERIDE_DIR"):
            home = Path(explicit).expanduser().resolve()
            state = home / "state"
        else:
            job = re.sub(r"\W", "", environment.get("SLURM_JOB_ID", ""))
            home = SHARED_MEMORY / (f"freeride-{os.getuid()}" + (f"-job{job}" if job else ""))
            state = Path(environment.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")) / "freeride"
        if explicit_state := environment.get("FREERIDE_STATE_DIR"):
            state = Path(explicit_state).expanduser().resolve()
        if _FIT_FOR_LIVE_FILES.fullmatch(str(home)):
            return cls(home, state, home / "live")
        return cls(home, state, SHARED_MEMORY / f"{live_prefix()}{_digest(home)}")

    @property
    def lock(self) -> Path:
        return self.live / "agent.lock"

    @property
    def events_endpoint(self) -> str:
        return f"ipc://{self.live}/events"

    @property
    def control_endpoint(self) -> str:
        return f"ipc://{self.live}/control"

    @property
    def gate_link(self) -> Path:
        return self.live / "gate.so"

    @property
    def state_link(self) -> Path:
        """To the state directory of the agent, which a client may not have been told."""
        return self.live / "state"

    @property
    def mps(self) -> Path:
        """Not under `live`, since the daemon has to outlive the agent while a trainer is its client."""
        return SHARED_MEMORY / f"freeride-{os.getuid()}-mps-{_digest(self.home)}"

    def page(self, device: str) -> Path:
        return self.live / f"{device.replace(':', '-')}.page"

    def trainer_status(self, device: str, writer: str) -> Path:
        return self.page(device).with_suffix(f".{writer}.status")

    def make_home(self) -> None:
        self.home.mkdir(mode=0o700, parents=True, exist_ok=True)
        if self.live.parent == self.home and self.home.stat().st_uid not in (0, os.getuid()):
            raise FreeRideError(f"{self.home} belongs to another user: set FREERIDE_DIR to another place")


def _digest(home: Path) -> str:
    return hashlib.sha256(os.fsencode(home)).hexdigest()[:16]


def live_prefix() -> str:
    return f"freeride-{os.getuid()}-live-"


def lasting_link(target: Path) -> Path:
    """A plain path to a file, which outlives any agent."""
    link = SHARED_MEMORY / f"freeride-{os.getuid()}-links" / f"{_digest(target)}{target.suffix}"
    make_private(link.parent)
    with contextlib.suppress(FileExistsError):
        link.symlink_to(target)
    return link


def require_private(directory: Path) -> None:
    """Anyone can make a directory in /dev/shm, and whoever owns ours could run commands as us."""
    found = directory.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o077:
        raise FreeRideError(f"{directory} is not a private directory of yours: set FREERIDE_DIR to another place")


def make_private(directory: Path) -> None:
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    require_private(directory)
