"""FreeRide lends the idle time of pipeline-parallel training to other GPU work.

These names are the public interface; every submodule is private.
"""

from freeride.attaching import attach
from freeride.client import AsyncClient, Client
from freeride.errors import FreeRideError
from freeride.hooks import bubble, step
from freeride.worker.context import Context
from freeride.worker.definition import task

__version__ = "0.1.0"
__all__ = ["AsyncClient", "Client", "Context", "FreeRideError", "attach", "bubble", "step", "task"]
