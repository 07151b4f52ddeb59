"""The public attach(): lending, and on request adapting to slow links. `freeride launch` attaches through here too."""

import os
import sys

from freeride import hooks
from freeride.hooks import automatic, setting
from freeride.hooks.attachment import Hooks

ADAPT_VARIABLE = "FREERIDE_ADAPT"  # `freeride launch --adapt` sets it


def attach(engine: object = None, *, adapt: bool = False) -> Hooks:
    """Lends the engine's bubbles from now on. Never raises: what it cannot do gets one warning.

    With `adapt`, given on every rank before the same iteration, it also fits the schedule to slow links.
    """
    attached = hooks.attach(engine)
    if adapt:
        _adapt(attached, engine)
    return attached


def attach_on_import(module_name: str) -> None:
    is_asked = os.environ.get(ADAPT_VARIABLE, "").lower() not in ("", "0", "false", "no")
    automatic.hook(module_name, _adapt if is_asked else None)


def _adapt(attached: Hooks, engine: object) -> None:
    # With no torch there is no engine, and the hooks have said so.
    if setting.reason_to_stay_out() is None and "torch" in sys.modules:
        from freeride.adapt.start import adapt_until_undone

        adapt_until_undone(attached._patches, engine)
