"""The operator's off switch. It is a file and a word in each page, so it needs no agent that answers.

The file in the home directory outlasts an agent. That may be on shared storage, which can stall, so a running agent
watches a copy in the live directory.
"""

import contextlib
import enum
from pathlib import Path

from freeride.bus import native
from freeride.bus.page import Page
from freeride.system.paths import Paths, require_private


class Switch(enum.StrEnum):
    ON = "on"
    PAUSED = "paused"
    EVICTED = "evicted"


_MARKED = (Switch.EVICTED, Switch.PAUSED)  # the first that has a file counts


def read(paths: Paths) -> Switch:
    return _read(paths.home)


def read_live(paths: Paths) -> Switch:
    return _read(paths.live)


def copy_to_live(paths: Paths) -> None:
    """For an agent that starts."""
    for position in _MARKED:
        if (paths.home / position).exists():
            (paths.live / position).touch()
        else:
            (paths.live / position).unlink(missing_ok=True)


def turn(paths: Paths, position: Switch) -> None:
    if position is Switch.ON:
        for directory in (paths.home, paths.live):
            for marked in _MARKED:
                (directory / marked).unlink(missing_ok=True)
        return
    paths.make_home()
    try:
        (paths.home / position).touch()
    finally:
        with contextlib.suppress(FileNotFoundError):  # no agent has run yet
            _tell_the_live_side(paths, position)


def _read(directory: Path) -> Switch:
    return next((position for position in _MARKED if (directory / position).exists()), Switch.ON)


def _tell_the_live_side(paths: Paths, position: Switch) -> None:
    require_private(paths.live)
    (paths.live / position).touch()
    if position is not Switch.PAUSED:
        return  # to be evicted, tasks need a few more bubbles
    for path in paths.live.glob("*.page"):
        page = Page(path)
        page.fields.paused = 1
        for owner in range(1, native.SLOTS + 1):
            page.freeze(owner)
        page.resign()
