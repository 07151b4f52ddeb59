"""The memory that this process and its children can have: the machine's, or less under a cgroup."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil


class HostMemory(NamedTuple):
    total_bytes: int
    available_bytes: int


class _Files(NamedTuple):
    limits: tuple[str, ...]
    usage: str
    cache_keys: tuple[str, str]


_V2 = _Files(("memory.max", "memory.high"), "memory.current", ("active_file", "inactive_file"))
_V1 = _Files(("memory.limit_in_bytes",), "memory.usage_in_bytes", ("total_active_file", "total_inactive_file"))


class Gauge:
    def __init__(self, membership: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")) -> None:
        total_bytes = psutil.virtual_memory().total
        self._groups = [
            group for group in _groups(membership, root) if (found := _read(*group)) and found.total_bytes < total_bytes
        ]

    def read(self) -> HostMemory:
        machine = psutil.virtual_memory()
        found = [HostMemory(machine.total, machine.available), *filter(None, (_read(*group) for group in self._groups))]
        return HostMemory(*map(min, zip(*found, strict=True)))


def _groups(membership: Path, root: Path) -> Iterator[tuple[Path, _Files]]:
    """Ours and those above it. A container sees its own at the root, whatever its path is said to be."""
    with contextlib.suppress(OSError):
        for line in membership.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "memory" in controllers.split(","):
                own = Path(path.lstrip("/"))
                for group in (own, *own.parents):
                    yield (root / "memory" / group, _V1) if controllers else (root / group, _V2)


def _read(group: Path, files: _Files) -> HostMemory | None:
    with contextlib.suppress(OSError, ValueError):
        limits = ((group / name).read_text().strip() for name in files.limits if (group / name).exists())
        limit_bytes = min(int(limit) for limit in limits if limit != "max")
        counts = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
        cache_bytes = sum(int(counts.get(key, 0)) for key in files.cache_keys)
        return HostMemory(limit_bytes, limit_bytes - int((group / files.usage).read_text()) + cache_bytes)
    return None
