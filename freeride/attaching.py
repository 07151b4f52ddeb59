"""The public attach(): lending, and on request adapting to slow links."""

import sys

from freeride import hooks
from freeride.hooks import setting
from freeride.hooks.attachment import Hooks


def attach(engine: object = None, *, adapt: bool = False) -> Hooks:
    """Lends the engine's bubbles from now on. Never raises: what it cannot do gets one warning.

    With `adapt`, given on every rank before the same iteration, it also fits the schedule to slow links.
    """
    attached = hooks.attach(engine)
    # With no torch there is no engine, and the hooks have said so.
    if adapt and setting.reason_to_stay_out() is None and "torch" in sys.modules:
        from freeride.adapt.start import start

        if (adaptation := start(engine)) is not None:
            attached._patches.on_undo(adaptation.stop)
    return attached
