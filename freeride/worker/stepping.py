"""Starts each of a task's steps when its pacer allows, and counts the step once the device has done its work."""

from freeride.worker import cuda
from freeride.worker.checkpoints import Checkpoints
from freeride.worker.pacing import Pacer


class Stepper:
    def __init__(self, device: str, pacer: Pacer, checkpoints: Checkpoints) -> None:
        self.count = 0  # the steps whose Python code has ended; the GPU may still be working on the last
        self._total: int | None = None
        self._pacer = pacer
        self._checkpoints = checkpoints
        self._is_on_a_gpu = device == "cuda"
        self._fence = cuda.StepFence() if self._is_on_a_gpu and pacer.may_run_ahead else None
        self._is_in_a_step = False

    def expect(self, more_steps: int | None) -> None:
        """Sets the total that progress reports show, at the start of a loop."""
        self._end()
        self._total = None
        if more_steps and self.count + more_steps < 2**63:
            self._total = self.count + more_steps
        self.settle()

    def begin(self) -> None:
        # The last step ends only now that the next item is fetched, so that a loader works while the GPU does.
        self._end()
        self._pacer.before_step()
        self._is_in_a_step = True

    def settle(self) -> None:
        """Ends the present step, if there is one, and waits until the device has done all its work."""
        self._end()
        self.wait_for_the_device()
        self._report(self.count)

    def wait_for_the_device(self) -> None:
        if self._is_on_a_gpu:
            cuda.synchronize()

    def _end(self) -> None:
        if not self._is_in_a_step:
            return
        self._is_in_a_step = False
        self.count += 1
        if self._fence:
            is_done = self._fence.step_queued()
        else:
            self.wait_for_the_device()
            is_done = True
        self._pacer.after_step()
        self._report(self.count if is_done else self.count - 1)

    def _report(self, steps_done: int) -> None:
        if not self._checkpoints.is_resuming:
            self._pacer.report(steps_done, self._total)
