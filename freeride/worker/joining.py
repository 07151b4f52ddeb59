"""Makes one file of each output of a task's shards. The shard that is the last to hand in its part does that.

A shard writes its part of an output into a hidden folder beside that output. When it ends, it hands the part in: it
writes a receipt, which lists its parts, into the folder that all the shards share.
"""

import contextlib
import fcntl
import hashlib
import os
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec

from freeride.errors import FreeRideError
from freeride.system import durable
from freeride.worker.checkpoint_format import SavedOutput, checksum_of_start

FORMAT_VERSION = 1


class _Receipt(msgspec.Struct):
    outputs: list[str]
    finished: bool
    parts: dict[str, tuple[int, int]] = {}  # each output's size in bytes and checksum; old receipts have none


@dataclass(frozen=True)
class Shard:
    index: int
    count: int
    shared: Path

    def part(self, output: Path) -> Path:
        return self._parts_folder(output) / str(self.index)

    def _parts_folder(self, output: Path) -> Path:
        mark = hashlib.sha256(os.fsencode(self.shared.name + output.name)).hexdigest()[:12]
        return output.with_name(f".{mark}.shards")

    def _receipt(self, index: int) -> Path:
        return self.shared / f"handed-in.{index}"

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        with (self.shared / "lock").open("a+b") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def has_finished(self) -> bool:
        """If it has not, it is about to write its parts again, so this takes back what a failed attempt handed in."""
        receipt = self._receipt(self.index)
        if not receipt.exists():
            return False
        if _read_receipt(receipt).finished:
            return True
        with self._locked():
            receipt.unlink()
        return False

    def hand_in(self, outputs: Iterable[SavedOutput], *, finished: bool) -> None:
        """Writes this shard's receipt. A shard that fails still hands in the outputs that it has completed."""
        parts = {str(output.name): (output.size_bytes, output.checksum) for output in outputs}
        receipt = _Receipt(list(parts), finished, parts)
        durable.write_json(self._receipt(self.index), FORMAT_VERSION, msgspec.structs.asdict(receipt))

    def join_if_last(self) -> None:
        """This may be cut short at any point, and called again."""
        with self._locked():
            paths = [self._receipt(index) for index in range(self.count)]
            present = set(os.listdir(self.shared))
            if any(path.name not in present for path in paths):
                return
            receipts = [_read_receipt(path) for path in paths]
            outputs = {name for receipt in receipts for name in receipt.outputs}
            failed = [receipt for receipt in receipts if not receipt.finished]
            joined_mark = self.shared / "joined"
            if not joined_mark.exists():
                for name in outputs:
                    if all(name in receipt.outputs for receipt in failed):
                        self._join(Path(name), receipts)
            if not failed:
                durable.write_json(joined_mark, FORMAT_VERSION, {})
                for name in outputs:
                    shutil.rmtree(self._parts_folder(Path(name)), ignore_errors=True)

    def _join(self, output: Path, receipts: list[_Receipt]) -> None:
        folder = self._parts_folder(output)
        writers = [index for index, receipt in enumerate(receipts) if str(output) in receipt.outputs]
        for index in writers:
            if not _is_whole(folder / str(index), receipts[index].parts.get(str(output))):
                raise FreeRideError(
                    f"shard {index}'s part of {output} in {folder} is gone or damaged: submit the task anew"
                )
        draft = folder / "whole"
        with durable.drafting(output, draft), draft.open("wb") as whole:
            for index in writers:
                with (folder / str(index)).open("rb") as part:
                    shutil.copyfileobj(part, whole)


def _read_receipt(path: Path) -> _Receipt:
    receipt: _Receipt = durable.read_checked(path, {FORMAT_VERSION: _Receipt})
    return receipt


def _is_whole(part: Path, handed_in: tuple[int, int] | None) -> bool:
    if not part.exists():
        return False
    if handed_in is None:
        return True
    size_bytes = part.stat().st_size
    return handed_in == (size_bytes, checksum_of_start(part, size_bytes))
