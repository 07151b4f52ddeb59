"""A task's checkpoint folder: snapshots of its state, and checkpoint.json, which names those that a resume needs.

Replacing checkpoint.json is the commit. The snapshots and the outputs are on the disk before that.
"""

import contextlib
import hashlib
import os
import secrets
import shutil
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from freeride.errors import FreeRideError
from freeride.system import durable
from freeride.worker import checkpoint_format, state
from freeride.worker.checkpoint_format import Checkpoint, Header, SavedLoop, SavedOutput, Snapshot, Unusable
from freeride.worker.joining import Shard
from freeride.worker.outputs import Output, OutputFile, Shared, file_that_holds
from freeride.worker.stop_signals import StopSignals

# With more snapshots than this, the unused ones are looked for only each time that their number has doubled.
_FEW_SNAPSHOTS = 32


class CannotResume(FreeRideError):
    """The task has shown that its checkpoint does not suit it. The checkpoint is dropped, and it is started again."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"cannot resume from its checkpoint, so it goes back further: {cause}")


class Checkpoints:
    """With no directory nothing is saved, and outputs are only written."""

    def __init__(self, directory: Path | None = None, shard: Shard | None = None) -> None:
        self.directory = directory
        self.shard = shard
        self.signals = StopSignals()
        self.objects: dict[str, Any] = {}  # as given to ctx.state()
        self.is_wanted = False  # whether the task has named any state or output
        self.header = Header()
        self._files: dict[Path, OutputFile] = {}  # by the name that was given to ctx.output()
        self._outputs: dict[Path, Output] = {}  # the same, as the task sees them
        self._shared = Shared(self.signals)
        self._unclaimed: dict[str, SavedOutput] = {}  # outputs in version 1, by file, until the task names them
        self._task_id = directory.parent.name if directory else secrets.token_hex()
        self._first_generators: dict[str, Any] = {}
        self._snapshots: dict[str, Snapshot] = {}  # all that are in the folder, by file
        self._synced: set[str] = set()
        self._snapshots_after_a_sweep = 0
        if directory:
            self._find_a_usable_checkpoint(directory)

    def _find_a_usable_checkpoint(self, directory: Path) -> None:
        try:
            self.header = checkpoint_format.read(directory)
        except Unusable as error:
            _say_it_goes_back(error, has_an_earlier_one=False)
        while self.header.checkpoints:
            try:
                self._require_whole(directory, self.header.checkpoints[0])
                break
            except Unusable as error:
                _say_it_goes_back(error, has_an_earlier_one=len(self.header.checkpoints) > 1)
                self.drop_the_newest()
        self._snapshots = {each.file: each for each in _snapshots_in(self.header)}
        self._synced = set(self._snapshots)
        self._shared.are_muted = bool(self.header.checkpoints)
        for path in directory.glob("state-*"):
            if path.name not in self._snapshots:
                path.unlink()

    def _require_whole(self, directory: Path, checkpoint: Checkpoint) -> None:
        for snapshot in _snapshots_in(replace(self.header, checkpoints=[checkpoint])):
            path = directory / snapshot.file
            if not path.exists() or checkpoint_format.sha256_of(path) != snapshot.sha256:
                raise Unusable(f"{path} is damaged")
        for saved in checkpoint.outputs:
            file = file_that_holds(saved)
            has_another_draft = saved.draft and file != saved.draft and os.path.exists(saved.draft)
            if file is None or has_another_draft:
                raise Unusable(f"{saved.path} is not as the checkpoint left it")

    def drop_the_newest(self) -> None:
        earlier = self.header.checkpoints[1:]
        if earlier:
            self._write(replace(self.header, steps=earlier[0].loops[-1].steps, checkpoints=earlier))
        else:
            self._write(Header())

    @property
    def is_resuming(self) -> bool:
        """True until the task is back where its checkpoint was."""
        return self._shared.are_muted

    def begin(self) -> None:
        """Prepares for the call of the task's function."""
        if self.header.first_generators:
            state.restore_generators(self.load(self.header.first_generators))
        self._first_generators = state.capture_generators()
        if not self.header.checkpoints:
            return
        # The step that opened an output may be skipped, and the output must still be completed.
        for saved in self.header.checkpoints[0].outputs:
            if saved.name is None:
                self._unclaimed[saved.path] = saved
            else:
                self._files[Path(saved.name)] = OutputFile(saved, self._shared)

    def end_the_resume(self) -> None:
        self._shared.are_muted = False

    def add_state(self, objects: dict[str, Any]) -> None:
        for name, holder in objects.items():
            state.require_saveable(name, holder)
        self.objects |= objects
        self.is_wanted = True

    def add_output(self, name: Path, *, whole: bool) -> Output:
        self.is_wanted = True
        if name not in self._files:
            self._files[name] = OutputFile(self._new_output(name, whole=whole), self._shared)
        if name not in self._outputs:
            self._outputs[name] = Output(self._files[name])
        return self._outputs[name]

    def _new_output(self, name: Path, *, whole: bool) -> SavedOutput:
        path = self.shard.part(name) if self.shard else name
        draft = None
        if whole and not self.shard:  # a shard's part is hidden anyway
            digest = hashlib.sha256(os.fsencode(self._task_id + path.name)).hexdigest()
            draft = str(path.with_name(f".{digest[:12]}.partial"))
        for file in (draft, str(path)):
            if file in self._unclaimed:
                old = self._unclaimed.pop(file)
                return SavedOutput(str(name), str(path), draft, old.size_bytes, old.checksum)
        return SavedOutput(str(name), str(path), draft)

    def outputs_now(self) -> list[SavedOutput]:
        return [*self._unclaimed.values(), *(file.as_saved() for file in self._files.values())]

    def load(self, snapshot: Snapshot) -> dict[str, Any]:
        assert self.directory
        return state.load(self.directory / snapshot.file, snapshot.codec)

    def free_bytes(self) -> int:
        assert self.directory
        return shutil.disk_usage(self.directory.parent).free

    def add_snapshot(self, captured: dict[str, Any], codec: str) -> Snapshot:
        """Writes a snapshot. Equal states share a file, which is synced only once a checkpoint needs it."""
        assert self.directory
        self.directory.mkdir(mode=0o700, exist_ok=True)
        draft = self.directory / "state-new"
        try:
            with durable.open_private(draft) as file:
                state.dump(captured, file, codec)
            digest = checkpoint_format.sha256_of(draft)
            snapshot = Snapshot(f"state-{digest[:32]}", digest, codec, draft.stat().st_size)
            if snapshot.file not in self._snapshots:
                durable.publish(draft, self.directory / snapshot.file, sync_folder=False)
                self._snapshots[snapshot.file] = snapshot
        finally:
            draft.unlink(missing_ok=True)
        return snapshot

    @property
    def needs_a_sweep(self) -> bool:
        if self._snapshots_after_a_sweep < _FEW_SNAPSHOTS:
            return len(self._snapshots) > self._snapshots_after_a_sweep
        return len(self._snapshots) > 2 * self._snapshots_after_a_sweep

    def sweep(self, loops: Iterable[SavedLoop]) -> None:
        """Removes the snapshots that neither these loops nor the committed checkpoints need."""
        assert self.directory
        needed = {snapshot.file for snapshot in _snapshots_in(self.header)}
        needed |= {loop.snapshot.file for loop in loops if loop.snapshot}
        for file in self._snapshots.keys() - needed:
            del self._snapshots[file]
            self._synced.discard(file)
            (self.directory / file).unlink(missing_ok=True)
        self._snapshots_after_a_sweep = len(self._snapshots)

    def flush_outputs(self, saved_outputs: list[SavedOutput]) -> None:
        for saved in saved_outputs:
            if saved.name is not None and saved.size_bytes:
                self._files[Path(saved.name)].flush(sync=self.directory is not None, up_to_bytes=saved.size_bytes)

    def commit(self, checkpoint: Checkpoint) -> None:
        """If this raises OSError, the last checkpoint still stands."""
        assert self.directory
        kept = [checkpoint]
        if checkpoint.skips_a_whole_loop:
            # The code after that loop may turn out to need its variables, so an earlier checkpoint stays in reserve.
            kept += [earlier for earlier in self.header.checkpoints if not earlier.skips_a_whole_loop][:1]
        first_generators = self.header.first_generators or self.add_snapshot(self._first_generators, "pickle")
        header = Header(checkpoint.loops[-1].steps, False, kept, first_generators)
        for file in {each.file for each in _snapshots_in(header)} - self._synced:
            durable.sync_file(self.directory / file)
            self._synced.add(file)
        self.flush_outputs(checkpoint.outputs)
        self._write(header)

    def _write(self, header: Header) -> None:
        if self.directory is not None:
            self.directory.mkdir(mode=0o700, exist_ok=True)
            checkpoint_format.write(self.directory, header)
            self.header = header

    def finish(self, steps: int) -> None:
        if self.is_resuming:
            raise CannotResume("the task ended before it got back there, and it must take the same steps")
        if any(self.shard or name.endswith(".partial") for name in self._unclaimed):
            raise CannotResume("an earlier FreeRide did not note the name of an output that a skipped step began")
        for file in self._files.values():
            file.complete()
        if self.shard:
            self.shard.hand_in(self.completed_outputs(), finished=True)
        with contextlib.suppress(OSError):  # the agent also notes that the task is done
            self._write(Header(steps, finished=True))
            if self.directory:
                self.sweep([])

    def completed_outputs(self) -> list[SavedOutput]:
        return [file.as_saved() for file in self._files.values() if file.is_complete]

    def give_up(self) -> None:
        self.signals.is_leaving = True
        needed = {saved.draft or saved.path for each in self.header.checkpoints for saved in each.outputs}
        for file in self._files.values():
            file.give_up(can_resume=self.directory is not None, drafts_to_keep=needed)


def _snapshots_in(header: Header) -> set[Snapshot]:
    snapshots = (loop.snapshot for checkpoint in header.checkpoints for loop in checkpoint.loops)
    return {each for each in (header.first_generators, *snapshots) if each}


def _say_it_goes_back(cause: Unusable, *, has_an_earlier_one: bool) -> None:
    fate = "goes back to an earlier checkpoint" if has_an_earlier_one else "starts over"
    print(f"freeride: {cause}, so the task {fate}", file=sys.stderr)
