"""Keeps a watched path whole while its task runs, even if the trainer deletes it.

At its first start, a task gets hard links to the path's files in a folder of its own, or copies where no link can be
made. The command reads these. They are made no earlier, so a long backlog takes no disk space from the trainer.

tasks/ID/settled.json  what the path held once it had stopped changing
tasks/ID/held.json     what the task's own folder holds, once that is complete
index/held/ID          that folder may exist, and is to be removed when the task has ended
"""

import contextlib
import os
import shutil
from pathlib import Path

from freeride.errors import FreeRideError
from freeride.store import contents, watches
from freeride.store.contents import Contents
from freeride.store.queue import Claim, Store, UnknownTask
from freeride.store.records import SKIPPED, State, WatchedPath
from freeride.system import durable

SETTLED_FILE = "settled.json"
_HELD_FILE = "held.json"
# A copy must leave room for the trainer's next checkpoint.
FREE_SPACE_PER_COPY = 3


def choose_folder(task_directory: Path, fixed_folder: Path, sample_file: Path | None) -> Path:
    """The place furthest from the trainer's own folders to which `sample_file` can be linked."""
    hidden_name = watches.HIDDEN_PREFIX + task_directory.name
    own = task_directory / "held"
    if sample_file is not None:
        for folder in (own, fixed_folder.parent / hidden_name, fixed_folder / hidden_name):
            with contextlib.suppress(OSError):
                os.link(sample_file.resolve(), folder)
                folder.unlink()
                return folder
    return own


def why_removed(path: str) -> str:
    return f"{SKIPPED}{path} was removed before its turn"


def is_held(task_directory: Path) -> bool:
    return (task_directory / _HELD_FILE).exists()


def hold(claim: Claim, watched: WatchedPath) -> None:
    """Raises an error whose text starts with SKIPPED if the path is no longer what it was when it settled."""
    if watched.refusal:
        raise FreeRideError(watched.refusal)
    held = contents.read(claim.directory / _HELD_FILE)
    if held is not None and held.items() <= _held_now(watched).items():
        return
    _remove(claim, watched)
    present = contents.of(watched.source)
    settled = contents.read(claim.directory / SETTLED_FILE) or present
    if not present or present != settled:
        raise _skip(claim, watched, settled)
    claim.store.entry("held", claim.record.id).touch()
    durable.sync_directory(claim.store.entry("held"))
    if not _reproduce(watched, settled):
        raise _skip(claim, watched, settled)
    contents.write(claim.directory / _HELD_FILE, _held_now(watched))


def _held_now(watched: WatchedPath) -> Contents:
    return contents.of(Path(watched.folder), most_entries=float("inf"))


def _skip(claim: Claim, watched: WatchedPath, settled: Contents) -> FreeRideError:
    present = contents.of(watched.source)
    # What is left of a removal that was cut short would settle too, and must get no task.
    if present and settled.keys() - present.keys():
        return FreeRideError(f"{SKIPPED}part of {watched.path} was removed before its turn")
    for made in claim.store.made_by(watched.watch_id):
        if made.task_id == claim.record.id:
            watches.allow_another_task(claim.store, watched.watch_id, made)
    if present:
        return FreeRideError(f"{SKIPPED}{watched.path} changed again, and gets another task once it has settled")
    return FreeRideError(why_removed(watched.path))


def _reproduce(watched: WatchedPath, settled: Contents) -> bool:
    """Returns whether every file was still as it had settled."""
    source = watched.source.resolve()
    Path(watched.folder).mkdir(mode=0o700)
    watched.held.parent.mkdir(parents=True, exist_ok=True)
    left_bytes = sum(entry.size_bytes for entry in settled.values())
    try:
        for name, entry in settled.items():
            original, held = source / name, watched.held / name
            if entry.kind == "folder":
                held.mkdir()
            elif entry.kind == "link":
                held.symlink_to(_target_from_elsewhere(original, source))
            else:
                is_linked = _link_or_copy(original, held, left_bytes)
                if contents.entry_of(held if is_linked else original, follow=False) != entry:
                    return False
            left_bytes -= entry.size_bytes
    except FileNotFoundError:
        return False
    return True


def _target_from_elsewhere(link: Path, top: Path) -> str:
    """A link to something within `top` stays within it."""
    link.lstat()  # realpath() would not notice that it is gone
    target = Path(os.path.realpath(link))
    return os.path.relpath(target, link.parent) if target.is_relative_to(top) else str(target)


def _link_or_copy(original: Path, new: Path, needed_bytes: int) -> bool:
    """Returns whether it made a link."""
    try:
        os.link(original, new, follow_symlinks=False)
    except FileNotFoundError:
        raise
    except OSError as error:
        if shutil.disk_usage(new.parent).free < FREE_SPACE_PER_COPY * needed_bytes:
            raise FreeRideError(
                f"cannot link {original} ({error.strerror}), and {new.parent} has too little room for a copy"
            ) from error
        shutil.copy2(original, new, follow_symlinks=False)
        return False
    return True


def finish(claim: Claim, watched: WatchedPath) -> str | None:
    """After a run that exited with 0. Returns why its result cannot be trusted, if it cannot."""
    try:
        held, present = contents.read(claim.directory / _HELD_FILE) or {}, _held_now(watched)
        if not present:
            return f"{watched.folder}, from which it read {watched.path}, was removed while it ran"
        # A hard link does not guard against a program that writes into the same file.
        if any(present.get(name, entry) != entry for name, entry in held.items()):
            return f"{watched.path} was written to while the task read it: save each version under a new name"
        _deliver_outputs(claim, watched, {name: entry for name, entry in present.items() if name not in held})
    except (OSError, FreeRideError) as error:
        return f"cannot put its output beside {watched.path}: {error}"
    return None


def _deliver_outputs(claim: Claim, watched: WatchedPath, outputs: Contents) -> None:
    """What the command wrote to `{}.json` or `{}/scores` goes where the real path would have put it."""
    for name, entry in outputs.items():
        watches.note_output(claim.store, watched.watch_id, watched.as_matched(name))
        written, destination = Path(watched.folder, name), Path(watched.root, name)
        if not destination.parent.is_dir():  # the trainer has removed it
            destination = claim.directory / "files" / name
            destination.parent.mkdir(parents=True, exist_ok=True)
        if entry.kind == "folder":
            destination.mkdir(exist_ok=True)
        else:
            destination.unlink(missing_ok=True)
            _link_or_copy(written, destination, needed_bytes=0)


def release_ended(store: Store) -> None:
    """Frees the disk space that ended tasks hold. It can take long, since it may delete whole checkpoints."""
    for task_id in store.listed("held"):
        with contextlib.suppress(OSError, FreeRideError):  # the entry stays, for another try
            try:
                claim = store.claim(task_id) if store.read(task_id).has_ended else None
            except UnknownTask:
                store.entry("held", task_id).unlink()
                continue
            if claim:
                with claim:
                    release(claim)


def release(claim: Claim) -> None:
    record = claim.record
    if not record.has_ended or (watched := record.request.watched) is None:
        return
    held = contents.read(claim.directory / _HELD_FILE)
    if held is not None and record.state is not State.DONE:
        for name, entry in _held_now(watched).items():
            if name not in held and entry.kind == "file":  # unfinished output
                os.makedirs((claim.directory / "files" / name).parent, exist_ok=True)
                shutil.move(Path(watched.folder, name), claim.directory / "files" / name)
    _remove(claim, watched)
    claim.store.entry("held", record.id).unlink(missing_ok=True)


def _remove(claim: Claim, watched: WatchedPath) -> None:
    (claim.directory / _HELD_FILE).unlink(missing_ok=True)
    folder = Path(watched.folder)
    if folder.name not in ("held", watches.HIDDEN_PREFIX + claim.record.id):
        raise durable.Damaged(claim.directory / "task.json", f"{folder} is not the task's own folder")
    with contextlib.suppress(FileNotFoundError):
        shutil.rmtree(folder)
