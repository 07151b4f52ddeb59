"""Runs at the start of every Python under `freeride launch`, and loads FreeRide only once a framework is imported."""

import importlib.machinery
import importlib.util
import os
import sys

WATCHED = (
    "torch",
    "safetensors.torch",
    "deepspeed.runtime.pipe.engine",
    "torch.distributed.pipelining.schedules",
    "megatron.core.pipeline_parallel.schedules",
)


class _ImportWatch:
    def __init__(self) -> None:
        self._has_failed = False

    def find_spec(
        self, name: str, path: object = None, target: object = None
    ) -> "importlib.machinery.ModuleSpec | None":
        if name not in WATCHED:
            return None
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)  # type: ignore[arg-type]
        if spec and isinstance(loader := spec.loader, importlib.machinery.SourceFileLoader):
            execute = loader.exec_module

            def exec_module(module: object) -> None:
                del vars(loader)["exec_module"]
                execute(module)  # type: ignore[arg-type]
                self._hook(name)

            vars(loader)["exec_module"] = exec_module
        return spec

    def _hook(self, name: str) -> None:
        if self._has_failed:
            return
        try:
            importlib.import_module("freeride.attaching").attach_on_import(name)
        except Exception as error:
            if signals := sys.modules.get("freeride.hooks.signals"):
                signals.pass_on_if_the_trainers(error)
            self._has_failed = True
            print(f"FreeRide lends nothing, and training goes on: {sys.executable} met {error!r}", file=sys.stderr)


def _run_the_shadowed_one() -> None:
    here = os.path.dirname(__file__)
    paths = [path for path in sys.path if os.path.abspath(path) != here]
    spec = importlib.machinery.PathFinder.find_spec(__name__, paths)
    if spec and spec.loader:
        sys.modules[__name__] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[__name__])


def _launch_on_this_node() -> None:
    """The launch may have run on another node, and its command has started this process. See cli/other_nodes.py."""
    node = os.uname().nodename
    if "PYTHON_FREERIDE_LAUNCH" not in os.environ or os.environ.get("FREERIDE_LAUNCHED_ON") == node:
        return
    os.environ["FREERIDE_LAUNCHED_ON"] = node
    try:
        importlib.import_module("freeride.cli.launch").launch_again()
    except Exception as error:
        print(f"FreeRide lends nothing on {node}, and training goes on: {error}", file=sys.stderr)


if __name__ == "sitecustomize":
    _launch_on_this_node()
    sys.meta_path.insert(0, _ImportWatch())
    _run_the_shadowed_one()
