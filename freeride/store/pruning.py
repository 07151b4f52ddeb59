"""Removes the folders of tasks that ended long ago."""

import contextlib
import os
import shutil
from dataclasses import dataclass, field
from pathlib import Path

from freeride.errors import FreeRideError
from freeride.store import held_paths, watches
from freeride.store.ids import is_watch, is_whole
from freeride.store.queue import Store, UnknownTask
from freeride.store.records import State

# Of a task that was submitted with a key, these stay, so that the key still gives its id and its state.
_KEPT_FOR_A_KEY = {"task.json", "lock"}
_REMOVED_SUFFIX = ".removed"


@dataclass
class _Submission:
    """What one `submit` made. It is removed as a whole, or not at all."""

    id: str
    task_ids: list[str] = field(default_factory=list)
    is_old: bool = True
    runs_after: set[str] = field(default_factory=set)


def prune(store: Store, ended_before_s: float, *, dry_run: bool) -> tuple[list[str], list[str]]:
    """Returns the submissions that it pruned, and the tasks whose records are gone with them."""
    submissions = _submissions(store, ended_before_s)
    _keep_what_others_need(submissions)
    keyed_ids = _keyed_ids(store)
    old = [each for each in submissions if each.is_old and (each.id not in keyed_ids or _has_files(store, each))]
    removed_ids: list[str] = []
    if dry_run:
        return [each.id for each in old], removed_ids
    pruned_ids = []
    for submission in old:
        has_key = submission.id in keyed_ids
        if is_whole(submission.id) and not has_key:
            _remove(store.directory(submission.id))
        pruned = [each for each in submission.task_ids if _prune_task(store, each, keep_record=has_key)]
        if pruned == submission.task_ids:
            pruned_ids.append(submission.id)
        if not has_key:
            removed_ids += pruned
    for left_over in (store.root / "tasks").glob(f"*{_REMOVED_SUFFIX}"):
        shutil.rmtree(left_over, ignore_errors=True)  # another prune may be at it too
    return pruned_ids, removed_ids


def _submissions(store: Store, ended_before_s: float) -> list[_Submission]:
    found: dict[str, _Submission] = {}
    all_ids = store.all_ids()
    whole_ids = set(filter(is_whole, all_ids))
    owners: dict[str, _Submission] = {}
    for whole_id in sorted(whole_ids):
        whole = found[whole_id] = _Submission(whole_id)
        try:
            owners |= dict.fromkeys(store.parts(whole_id), whole)
            if is_watch(whole_id):
                whole.runs_after.update(watches.read(store, whole_id).request.after)
                whole.is_old = _is_older(store.directory(whole_id) / "cancelled", ended_before_s)
        except FreeRideError:  # what is damaged, or still being submitted, stays
            whole.is_old = False
    for task_id in all_ids:
        if task_id in whole_ids:
            continue
        submission = owners.get(task_id) or found.setdefault(task_id, _Submission(task_id))
        submission.task_ids.append(task_id)
        try:
            record = store.read(task_id)
        except FreeRideError:
            submission.is_old = False
            continue
        if record.state is not State.DONE:  # a failed or cancelled one can be retried
            submission.runs_after.update(record.prerequisites)
        # A record is last written when its task ends.
        submission.is_old &= record.has_ended and _is_older(store.directory(task_id) / "task.json", ended_before_s)
    return list(found.values())


def _is_older(path: Path, than_s: float) -> bool:
    with contextlib.suppress(FileNotFoundError):
        return path.stat().st_mtime <= than_s
    return False


def _keep_what_others_need(submissions: list[_Submission]) -> None:
    owners = {task_id: submission for submission in submissions for task_id in submission.task_ids}
    staying = [submission for submission in submissions if not submission.is_old]
    while staying:
        for needed in map(owners.get, staying.pop().runs_after):
            if needed and needed.is_old:
                needed.is_old = False
                staying.append(needed)


def _keyed_ids(store: Store) -> set[str]:
    return {os.readlink(link) for link in store.entry("keys").glob("*")}


def _has_files(store: Store, submission: _Submission) -> bool:
    return any(set(os.listdir(store.directory(each))) - _KEPT_FOR_A_KEY for each in submission.task_ids)


def _prune_task(store: Store, task_id: str, *, keep_record: bool) -> bool:
    """Returns False for a task that has been queued again meanwhile."""
    try:
        claim = store.claim(task_id)
    except UnknownTask:  # another prune was quicker
        return True
    if claim is None:
        return False
    with claim:
        if not claim.record.has_ended:
            return False
        held_paths.release(claim)
        if not keep_record:
            _remove(claim.directory)
            return True
        for path in claim.directory.iterdir():
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            elif path.name not in _KEPT_FOR_A_KEY:
                path.unlink()
    return True


def _remove(directory: Path) -> None:
    """In one step, so that nobody finds half of it. Its files are deleted at the end."""
    with contextlib.suppress(FileNotFoundError):
        directory.rename(directory.with_suffix(_REMOVED_SUFFIX))
