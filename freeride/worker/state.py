"""Saves and restores the objects that a task names, and the random generators that it uses."""

import pickle
import random
import sys
from pathlib import Path
from typing import Any, BinaryIO

from freeride.worker.refilling import Originals

_CONTAINERS = (dict, list, set)


def require_saveable(name: str, holder: object) -> None:
    has_a_state_dict = hasattr(holder, "state_dict") and hasattr(holder, "load_state_dict")
    if not isinstance(holder, _CONTAINERS) and not has_a_state_dict:
        raise TypeError(
            f"ctx.state() cannot restore {name}, a {type(holder).__name__}: give a dict, a list, a set, "
            "or an object with state_dict() and load_state_dict()"
        )


def capture(objects: dict[str, Any], originals: Originals | None) -> dict[str, Any]:
    states = {name: each.state_dict() if hasattr(each, "state_dict") else each for name, each in objects.items()}
    kept = originals.still_in(objects) if originals else []
    return {"states": states, "originals": kept, "generators": capture_generators()}


def restore(objects: dict[str, Any], originals: Originals, captured: dict[str, Any]) -> None:
    originals.restore(objects, captured["states"], captured.get("originals"))
    restore_generators(captured["generators"])


def capture_generators() -> dict[str, Any]:
    generators: dict[str, Any] = {"python": random.getstate()}
    if numpy := sys.modules.get("numpy"):
        generators["numpy"] = numpy.random.get_state()
    if torch := sys.modules.get("torch"):
        generators["torch"] = torch.get_rng_state()
        if torch.cuda.is_initialized():
            generators["cuda"] = torch.cuda.get_rng_state()
    return generators


def array_bytes(value: object) -> int:
    if isinstance(value, dict):
        return sum(map(array_bytes, value.values()))
    if isinstance(value, list | tuple):
        return sum(map(array_bytes, value))
    return int(getattr(value, "nbytes", 0))


def codec() -> str:
    """A task that uses torch is saved in torch's format, which can be loaded onto another device."""
    return "torch" if "torch" in sys.modules else "pickle"


def dump(captured: dict[str, Any], file: BinaryIO, chosen_codec: str) -> None:
    if chosen_codec == "torch":
        sys.modules["torch"].save(captured, file, pickle_protocol=pickle.HIGHEST_PROTOCOL)
    else:
        pickle.dump(captured, file, pickle.HIGHEST_PROTOCOL)


def load(path: Path, saved_codec: str) -> dict[str, Any]:
    """Unpickling is safe here, because the task wrote the file itself, in its private folder."""
    if saved_codec == "torch":
        import torch

        return dict(torch.load(path, "cpu", weights_only=False))
    with path.open("rb") as file:
        return dict(pickle.load(file))


def restore_generators(generators: dict[str, Any]) -> None:
    random.setstate(generators["python"])
    if "numpy" in generators:
        import numpy.random

        numpy.random.set_state(generators["numpy"])
    if "torch" in generators:
        torch = sys.modules["torch"]
        torch.set_rng_state(generators["torch"])
        if "cuda" in generators and torch.cuda.is_initialized():
            torch.cuda.set_rng_state(generators["cuda"])
