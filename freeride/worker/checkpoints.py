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
from freeride.worker import checkpoint_format, state
from freeride.worker.checkpoint_format import Checkpoint, Header, SavedLoop, SavedOutput, Snapshot, Unusable
from freeride.worker.joining import Shard
from freeride.worker.outputs import Output, Shared, file_that_holds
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
        self.objects: dict[str, Any] = {}
        self.is_wanted = False
        self.header = Header()
        self._outputs: dict[Path, Output] = {}
        self._shared = Shared(self.signals)
        self._unclaimed: dict[str, SavedOutput] = {}  # those of version 1, by file, until the task names them
        self._draft_mark = directory.parent.name if directory else secrets.token_hex()
        self._first_generators: dict[str, Any] = {}
        self._snapshots: dict[str, Snapshot] = {}  # all in the folder, by file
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
            if file is None or (saved.draft and file != saved.draft and os.path.exists(saved.draft)):
                raise Unusable(f"{saved.path} is not as the checkpoint left it")

    def drop_the_newest(self) -> None:
        earlier = self.header.checkpoints[1:]
        self._write(
            replace(self.header, steps=earlier[0].loops[-1].steps, checkpoints=earlier) if earlier else Header()
        )

    @property
    def is_resuming(self) -> bool:
        """True until the task is back where its checkpoint was."""
        return self._shared.are_muted

    def begin(self) -> None:
        """Just before the task's function is called."""
        if self.header.first_generators:
            state.restore_generators(self.load(self.header.first_generators))
        self._first_generators = state.capture_generators()
        for saved in self.header.checkpoints[0].outputs if self.header.checkpoints else ():
            # The step that opened it may be skipped, and it must still be completed.
            if saved.name is None:
                self._unclaimed[saved.path] = saved
            else:
                self._outputs[Path(saved.name)] = Output(saved, self._shared)

    def arrive(self) -> None:
        self._shared.are_muted = False

    def add_state(self, objects: dict[str, Any]) -> None:
        for name, holder in objects.items():
            state.require_saveable(name, holder)
        self.objects |= objects
        self.is_wanted = True

    def add_output(self, name: Path, *, whole: bool) -> Output:
        self.is_wanted = True
        if name not in self._outputs:
            path, draft = self.shard.part(name) if self.shard else name, None
            if whole and not self.shard:
                mark = hashlib.sha256(os.fsencode(self._draft_mark + path.name)).hexdigest()[:12]
                draft = str(path.with_name(f".{mark}.partial"))
            saved = SavedOutput(str(name), str(path), draft)
            if old := self._unclaimed.pop(draft or "", None) or self._unclaimed.pop(str(path), None):
                saved = replace(saved, size_bytes=old.size_bytes, checksum=old.checksum)
            self._outputs[name] = Output(saved, self._shared)
        return self._outputs[name]

    def outputs_now(self) -> list[SavedOutput]:
        return [*self._unclaimed.values(), *(output._as_saved() for output in self._outputs.values())]

    def load(self, snapshot: Snapshot) -> dict[str, Any]:
        assert self.directory
        return state.load(self.directory / snapshot.file, snapshot.codec)

    def free_bytes(self) -> int:
        assert self.directory
        return shutil.disk_usage(self.directory.parent).free

    def add_snapshot(self, captured: dict[str, Any], codec: str) -> Snapshot:
        """Equal states share a file. It is synced only if a checkpoint comes to need it."""
        assert self.directory
        self.directory.mkdir(mode=0o700, exist_ok=True)
        draft = self.directory / "state-new"
        try:
            with open(draft, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                state.dump(captured, file, codec)
            digest = checkpoint_format.sha256_of(draft)
            snapshot = Snapshot(f"state-{digest[:32]}", digest, codec, draft.stat().st_size)
            if snapshot.file not in self._snapshots:
                draft.replace(self.directory / snapshot.file)
                self._snapshots[snapshot.file] = snapshot
        finally:
            draft.unlink(missing_ok=True)
        return snapshot

    @property
    def needs_a_sweep(self) -> bool:
        last_count = self._snapshots_after_a_sweep
        return len(self._snapshots) > (last_count if last_count < _FEW_SNAPSHOTS else 2 * last_count)

    def sweep(self, loops: Iterable[SavedLoop]) -> None:
        """Removes the snapshots that neither these loops nor the committed checkpoints need."""
        assert self.directory
        needed = {each.file for each in (*_snapshots_in(self.header), *(loop.snapshot for loop in loops)) if each}
        for file in self._snapshots.keys() - needed:
            del self._snapshots[file]
            self._synced.discard(file)
            (self.directory / file).unlink(missing_ok=True)
        self._snapshots_after_a_sweep = len(self._snapshots)

    def flush_outputs(self, saved_outputs: list[SavedOutput]) -> None:
        for saved in saved_outputs:
            if saved.name is not None and saved.size_bytes:
                self._outputs[Path(saved.name)]._flush(sync=self.directory is not None, up_to_bytes=saved.size_bytes)

    def commit(self, checkpoint: Checkpoint) -> None:
        """After an OSError the last checkpoint still stands."""
        assert self.directory
        kept = [checkpoint]
        if checkpoint.skips_a_whole_loop:  # the code after that loop may turn out to need its variables
            kept += [earlier for earlier in self.header.checkpoints if not earlier.skips_a_whole_loop][:1]
        first_generators = self.header.first_generators or self.add_snapshot(self._first_generators, "pickle")
        header = Header(checkpoint.loops[-1].steps, False, kept, first_generators)
        for file in {each.file for each in _snapshots_in(header)} - self._synced:
            with (self.directory / file).open("rb") as snapshot_file:
                os.fsync(snapshot_file.fileno())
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
        if any(self.shard or file.endswith(".partial") for file in self._unclaimed):
            raise CannotResume("an earlier FreeRide did not note the name of an output that a skipped step began")
        for output in self._outputs.values():
            output._complete()
        if self.shard:
            self.shard.hand_in(self.completed_outputs(), finished=True)
        with contextlib.suppress(OSError):  # its agent is about to note the same
            self._write(Header(steps, finished=True))
            if self.directory:
                self.sweep([])

    def completed_outputs(self) -> list[SavedOutput]:
        return [output._as_saved() for output in self._outputs.values() if output._is_complete]

    def give_up(self) -> None:
        self.signals.is_leaving = True
        needed = {saved.draft or saved.path for each in self.header.checkpoints for saved in each.outputs}
        for output in self._outputs.values():
            output._give_up(can_resume=self.directory is not None, is_in_a_checkpoint=output._draft in needed)


def _snapshots_in(header: Header) -> set[Snapshot]:
    snapshots = (loop.snapshot for checkpoint in header.checkpoints for loop in checkpoint.loops)
    return {each for each in (header.first_generators, *snapshots) if each}


def _say_it_goes_back(cause: Unusable, *, has_an_earlier_one: bool) -> None:
    fate = "goes back to an earlier checkpoint" if has_an_earlier_one else "starts over"
    print(f"freeride: {cause}, so the task {fate}", file=sys.stderr)
