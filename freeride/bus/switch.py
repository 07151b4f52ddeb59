"""The operator's off switch. It is a file and a word in each page, so it needs no agent that answers."""

import contextlib
import enum

from freeride.bus import native
from freeride.bus.page import Page
from freeride.system.paths import Paths, require_private


class Switch(enum.StrEnum):
    ON = "on"
    PAUSED = "paused"
    EVICTED = "evicted"


def read(paths: Paths) -> Switch:
    marked = (position for position in (Switch.EVICTED, Switch.PAUSED) if (paths.home / position).exists())
    return next(marked, Switch.ON)


def turn(paths: Paths, position: Switch) -> None:
    if position is Switch.ON:
        for marked in (Switch.EVICTED, Switch.PAUSED):
            (paths.home / marked).unlink(missing_ok=True)
        return
    paths.make_home()
    try:
        (paths.home / position).touch()
    finally:
        if position is Switch.PAUSED:  # to be evicted, tasks need a few more bubbles
            _freeze_everything(paths)


def _freeze_everything(paths: Paths) -> None:
    with contextlib.suppress(FileNotFoundError):
        require_private(paths.live)
        for path in paths.live.glob("*.page"):
            page = Page(path)
            page.fields.paused = 1
            for owner in range(1, native.SLOTS + 1):
                page.freeze(owner)
            page.resign()
