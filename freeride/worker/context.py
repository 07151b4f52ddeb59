"""The `ctx` that a task is given."""

import os
import sys
from collections.abc import AsyncIterable, Iterable
from pathlib import Path
from typing import TypeVar

from freeride.errors import FreeRideError
from freeride.worker import loop_source
from freeride.worker.checkpoints import Checkpoints
from freeride.worker.controller import Controller
from freeride.worker.loops import Steps, length_of
from freeride.worker.outputs import Output
from freeride.worker.pacing import Pacer
from freeride.worker.stepping import Stepper

Item = TypeVar("Item")


class Context:
    """`device` is "cuda" or "cpu". A task sees only its own GPU."""

    def __init__(self, device: str, pacer: Pacer, checkpoints: Checkpoints | None = None) -> None:
        self.device = device
        self._pacer = pacer
        self._checkpoints = checkpoints or Checkpoints()
        # The runner uses these two as well. They are private only to keep them out of the task API.
        self._controller = Controller(device, pacer, self._checkpoints)
        self._has_read_its_shard = False

    @property
    def shard(self) -> tuple[int, int]:
        """(index, count) under `--shards`, and else (0, 1). Each shard must take its own share of the items."""
        self._has_read_its_shard = True
        shard = self._checkpoints.shard
        return (shard.index, shard.count) if shard else (0, 1)

    def setup(self) -> "Setup":
        """A `with` or `async with` block for the first use of the device. It starts in the longest bubble."""
        return Setup(self._controller.stepper, self._pacer)

    def state(self, **objects: object) -> None:
        """Saves these with each checkpoint, and restores them on a resume.

        Each has state_dict() and load_state_dict(), or is a dict, list or set. What is inside is refilled in place.
        """
        if self._controller.is_in_a_loop:
            raise FreeRideError("call ctx.state() outside ctx.steps(), or a resume would skip it")
        self._checkpoints.add_state(objects)

    def output(self, path: str | os.PathLike[str], *, whole: bool = False) -> Output:
        """A file of lines that is committed with each checkpoint. With `whole`, it appears only when complete."""
        return self._checkpoints.add_output(Path(path).resolve(), whole=whole)

    def steps(self, items: Iterable[Item] | AsyncIterable[Item], total: int | None = None) -> Steps[Item]:
        """Hands out `items` in bubbles, to `for` or `async for`. `total` is for items that have no length.

        A resume passes over those that are done. Items with a state_dict() in state() keep their own place instead.
        """
        length = length_of(items, total)
        self._controller.stepper.expect(length)
        variable_read_afterwards = None
        if self._controller.can_resume:
            caller = sys._getframe(1)
            variable_read_afterwards = loop_source.variable_read_afterwards(caller.f_code.co_filename, caller.f_lineno)
        return Steps(self._controller, items, length, variable_read_afterwards)


class Setup:
    """What ctx.setup() returns."""

    def __init__(self, stepper: Stepper, pacer: Pacer) -> None:
        self._stepper = stepper
        self._pacer = pacer

    def __enter__(self) -> None:
        self._stepper.settle()
        self._pacer.before_setup()

    def __exit__(self, exception_type: object, *details: object) -> None:
        if exception_type is None:
            self._stepper.wait_for_the_device()

    async def __aenter__(self) -> None:
        self.__enter__()

    async def __aexit__(self, exception_type: object, *details: object) -> None:
        self.__exit__(exception_type)
