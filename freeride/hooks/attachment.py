"""Picks the adapter for a training engine."""

import sys

from freeride.errors import FreeRideError
from freeride.hooks import setting, signals, status
from freeride.hooks.adapters import deepspeed, megatron, pipelining, stalls
from freeride.hooks.lender import Lender, warn_once
from freeride.hooks.patches import Patches
from freeride.hooks.watcher import watcher

# An engine carries its own hooks, so that nothing here keeps it, and its memory, alive.
_ATTRIBUTE = "_freeride_hooks"
_of_the_process: dict[str, "Hooks"] = {}


class Hooks:
    """What attach() returns. `active` says that the hooks are in place, whether or not an agent runs."""

    def __init__(self, engine: object) -> None:
        self._patches = Patches()
        self._lender: Lender | None = None
        self._is_attached = False
        self._reason = setting.reason_to_stay_out()
        if self._reason is not None:
            return
        try:
            self._install(engine)
        except Exception as error:
            self._patches.undo()
            signals.pass_on_if_the_trainers(error)
            self._reason = str(error) if isinstance(error, FreeRideError) else f"attach() failed with {error!r}"
            report_unhooked(self._reason)
            return
        self._is_attached = True

    def _install(self, engine: object) -> None:
        patches = self._patches
        adapter = next((adapter for adapter in (deepspeed, pipelining) if adapter.takes(engine)), None)
        if adapter is None and (engine is not None or "torch" not in sys.modules):
            raise FreeRideError(
                "attach() takes a DeepSpeed PipelineEngine, a torch pipeline schedule, or nothing once torch is "
                f"imported, not {type(engine).__name__}; mark other waits with freeride.bubble()"
            )
        patches.share(stalls.install)
        if adapter is not None:
            patches.share(_watching)
            self._lender = watcher.lender = lender = adapter.install(engine, patches)
            lender.acquire()
            patches.on_undo(lender.release)
        elif megatron.MODULE in sys.modules:
            patches.share(_watching)
            megatron.install(patches)

    @property
    def active(self) -> bool:
        return self.reason is None

    @property
    def reason(self) -> str | None:
        """Why the hooks are not active."""
        lender = self._lender or watcher.lender
        return lender.failure if self._is_attached and lender else self._reason

    def detach(self) -> None:
        """Leaves the engine as it was found."""
        if self._is_attached:
            self._is_attached, self._reason = False, "detached"
        self._patches.undo()


def _watching(patches: Patches) -> None:
    patches.on_undo(watcher.stand_down)


def report_unhooked(reason: str) -> None:
    warn_once(reason)
    with signals.ignoring(Exception):
        status.publish(setting.default_device(), unhooked=reason)


def attach(engine: object = None) -> Hooks:
    """Lends the engine's bubbles from now on. Never raises: what it cannot hook gets one warning."""
    if engine is None:
        holder, name = _of_the_process, "megatron" if megatron.MODULE in sys.modules else "torch"
    else:
        holder, name = getattr(engine, "__dict__", {}), _ATTRIBUTE
    hooks: Hooks | None = holder.get(name)
    if hooks is None or not hooks._is_attached:
        hooks = Hooks(engine)
        if hooks._is_attached:
            holder[name] = hooks
    return hooks
