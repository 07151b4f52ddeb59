"""The three kinds of id, which differ in their first letter: a task's, a sharded task's and a watch's."""

import re

from freeride.store.records import ID_DIGITS

TASK_PREFIX, SHARDED_PREFIX, WATCH_PREFIX = "t", "s", "w"
_ID = re.compile(f"[{TASK_PREFIX}{SHARDED_PREFIX}{WATCH_PREFIX}]{ID_DIGITS}")


def is_id(text: str) -> bool:
    return _ID.fullmatch(text) is not None


def is_sharded(task_id: str) -> bool:
    return is_id(task_id) and task_id.startswith(SHARDED_PREFIX)


def is_watch(task_id: str) -> bool:
    return is_id(task_id) and task_id.startswith(WATCH_PREFIX)


def is_whole(task_id: str) -> bool:
    """Whether the id serves several tasks."""
    return is_sharded(task_id) or is_watch(task_id)
