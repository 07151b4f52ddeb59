"""An agent that runs as a child for a while, as `freeride profile` and `freeride demo` need one."""

import contextlib
import os
import signal
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from freeride.bus import control
from freeride.errors import FreeRideError
from freeride.system.paths import Paths
from freeride.system.processes import Child

START_TIMEOUT_S = 30


@contextlib.contextmanager
def private_directory() -> Iterator[Path]:
    """Points this process and its children at a FREERIDE_DIR that nothing else uses."""
    before = dict(os.environ)
    with tempfile.TemporaryDirectory(prefix="freeride-") as directory:
        os.environ["FREERIDE_DIR"] = directory
        for name in ("FREERIDE_STATE_DIR", "FREERIDE_DISABLE", "FREERIDE_ADDRESS"):
            os.environ.pop(name, None)
        try:
            yield Path(directory)
        finally:
            os.environ.clear()
            os.environ.update(before)


@contextlib.contextmanager
def running_agent(devices: Sequence[str], *options: str) -> Iterator[Child]:
    paths = Paths.from_environment()
    with Child(["-m", "freeride.agents", "--devices", ",".join(devices), *options], end_signal=signal.SIGTERM) as agent:
        deadline_s = time.monotonic() + START_TIMEOUT_S
        while not (control.agent_is_running(paths) and "serving" in agent.output()):
            agent.require_alive("the agent")
            if time.monotonic() > deadline_s:
                raise FreeRideError(f"the agent did not start in {START_TIMEOUT_S} s")
            time.sleep(0.02)
        yield agent
