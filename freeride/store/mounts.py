"""Finds a mount on which two nodes could both hold a task's lock."""

import re
from pathlib import Path

import psutil

_NODE_LOCAL_LOCKS = re.compile(r"nolock|localflock|local_lock=(all|flock)|nobrl")


def option_that_keeps_locks_local(directory: Path) -> str | None:
    mounts = [mount for mount in psutil.disk_partitions(all=True) if directory.is_relative_to(mount.mountpoint)]
    options = max(mounts, key=lambda mount: len(mount.mountpoint)).opts.split(",") if mounts else []
    return next(filter(_NODE_LOCAL_LOCKS.fullmatch, options), None)
