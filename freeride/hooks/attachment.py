"""Picks the adapter for a training engine."""

from freeride.errors import FreeRideError
from freeride.hooks import setting
from freeride.hooks.deepspeed import DeepSpeedAdapter, is_pipeline_engine
from freeride.hooks.lender import warn_once
from freeride.hooks.patches import Patches

_attached: dict[int, "Hooks"] = {}


class Hooks:
    """What attach() returns. `active` says that the hooks are in place, whether or not an agent runs."""

    def __init__(self, engine: object) -> None:
        self._engine_id = id(engine)
        self._patches = Patches()
        self._adapter: DeepSpeedAdapter | None = None
        self._reason = setting.reason_to_stay_out()
        if self._reason is not None:
            return
        try:
            if not is_pipeline_engine(engine):
                raise FreeRideError(
                    f"attach() takes a DeepSpeed PipelineEngine, not {type(engine).__name__}; "
                    "mark other waits with freeride.bubble()"
                )
            adapter = DeepSpeedAdapter(engine)
            adapter.install(self._patches)
        except Exception as error:
            self._patches.undo()
            self._reason = str(error) if isinstance(error, FreeRideError) else f"attach() failed with {error!r}"
            warn_once(self._reason)
            return
        self._adapter = adapter
        adapter.lender.acquire()
        _attached[self._engine_id] = self

    @property
    def active(self) -> bool:
        return self.reason is None

    @property
    def reason(self) -> str | None:
        """Why the hooks are not active."""
        return self._adapter.lender.failure if self._adapter else self._reason

    def detach(self) -> None:
        """Leaves the engine as it was found."""
        adapter, self._adapter = self._adapter, None
        if adapter is not None:
            self._reason = "detached"
            adapter.go_inert()
            self._patches.undo()
            adapter.lender.release()
            del _attached[self._engine_id]


def attach(engine: object = None) -> Hooks:
    """Lends the engine's bubbles from now on. Never raises: what it cannot hook gets one warning."""
    return _attached.get(id(engine)) or Hooks(engine)
