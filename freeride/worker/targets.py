"""Finds the function behind `NAME` or `file.py:function`."""

import ast
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from freeride.errors import FreeRideError
from freeride.worker.definition import bind_arguments, is_task

BUILT_IN = {
    "pagerank": "freeride.tasks.pagerank:pagerank",
    "sgd": "freeride.tasks.sgd:sgd",
    "resize": "freeride.tasks.resize:resize",
    "image-train": "freeride.tasks.vision.train:image_train",
    "image-classify": "freeride.tasks.vision.classify:image_classify",
    "generate": "freeride.tasks.language.generate:generate",
    "embed": "freeride.tasks.language.embed:embed",
    "openai-batch": "freeride.tasks.language.openai_batch:openai_batch",
}
SHARDABLE = ("embed", "generate", "image-classify", "openai-batch", "resize")


def _split(target: str) -> tuple[Path, str]:
    file, _, function = target.rpartition(":")
    if not file.endswith(".py") or not function.isidentifier():
        raise FreeRideError(
            f"unknown task {target!r}: give one of {', '.join(BUILT_IN)}, or file.py:function; "
            "to submit a command, put -- before it"
        )
    if not Path(file).is_file():
        raise FreeRideError(f"no such file: {file} (looked from {Path.cwd()})")
    return Path(file), function


def check(target: str, arguments: Sequence[str], *, with_files: bool = True, sharded: bool = False) -> None:
    """Finds what mistakes it can without running any of the user's code."""
    if target in BUILT_IN:
        if sharded and target not in SHARDABLE:
            raise FreeRideError(f"{target} cannot be sharded: leave out --shards, which is for {', '.join(SHARDABLE)}")
        load(target, arguments, with_files=with_files)
        return
    file, function = _split(target)
    try:
        tree = ast.parse(file.read_bytes(), str(file))
    except (SyntaxError, ValueError, OSError) as error:
        raise FreeRideError(f"cannot read {file}: {error}") from error
    names = {getattr(node, field, None) for node in ast.walk(tree) for field in ("name", "asname", "id")}
    if function not in names and "*" not in names:  # `import *` may bring it in
        raise FreeRideError(f"{file} has no function {function!r}: name one that is marked @freeride.task")
    if sharded and not any(getattr(node, "attr", None) == "shard" for node in ast.walk(tree)):
        raise FreeRideError(f"{target} cannot be sharded: {file} never reads ctx.shard, so each would do all the work")


def load(
    target: str, arguments: Sequence[str], *, with_files: bool = True
) -> tuple[Callable[..., Any], inspect.BoundArguments]:
    if target in BUILT_IN:
        module_name, name = BUILT_IN[target].split(":")
        module = importlib.import_module(module_name)
    else:
        file, name = _split(target)
        module = _import_file(file.resolve())
    function: Any = getattr(module, name, None)
    if not is_task(function):
        raise FreeRideError(f"{target} is not a task: it must be a function marked @freeride.task")
    bound = bind_arguments(function, target, arguments)
    if target in BUILT_IN and with_files:
        _context, *options = bound.arguments.items()
        module.check(**dict(options))
    return function, bound


def _import_file(file: Path) -> Any:
    # As when it is run as a script, its neighbours can be imported. It keeps its own name where that is
    # free, so that a loader's worker processes can import it too.
    sys.path.insert(0, str(file.parent))
    name = file.stem if file.stem.isidentifier() and file.stem not in sys.modules else "_freeride_task"
    specification = importlib.util.spec_from_file_location(name, file)
    assert specification and specification.loader
    module = sys.modules[name] = importlib.util.module_from_spec(specification)
    specification.loader.exec_module(module)
    return module
