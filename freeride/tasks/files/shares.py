"""Divides one input among a task's shards. Each takes one stretch, so the joined output keeps the input's order."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import freeride
from freeride.system import durable
from freeride.tasks.files import checks, images


def of(ctx: freeride.Context, item_count: int) -> slice:
    """Returns the items that belong to this shard."""
    index, count = ctx.shard
    return slice(item_count * index // count, item_count * (index + 1) // count)


def as_first_seen(look: Callable[[], Any], name: str = "input") -> Any:
    """Returns what `look` gave in the first shard to get here. Shards start hours apart, and must agree on it."""
    path = Path(os.environ["FREERIDE_SHARDS_DIR"], f"{name}.json")
    if not path.exists():
        draft = Path(os.environ["FREERIDE_TASK_DIR"], path.name)
        draft.write_text(json.dumps({"format_version": 1, "input": look()}))
        durable.publish_unless_present(draft, path)
    return json.loads(path.read_text())["input"]


def all_images(folder: Path) -> list[Path]:
    names = as_first_seen(lambda: [str(path) for path in images.require_images(folder)])
    return [Path(name) for name in names]


def keep_unchanged(ctx: freeride.Context, name: str, path: Path) -> None:
    """Makes sure that every attempt and every shard of the task reads the same file. `name` says what it is for."""
    unchanged = checks.Unchanged(path)
    ctx.state(**{name: unchanged})
    _, shard_count = ctx.shard
    if shard_count > 1:
        is_the_same = unchanged.is_described_by(as_first_seen(unchanged.description, name))
        checks.require(is_the_same, f"{path} has changed since the first shard began: submit the task anew")
