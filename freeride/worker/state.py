"""Saves and restores the objects that a task names, and the random generators that it uses."""

import pickle
import random
import sys
from pathlib import Path
from typing import Any, BinaryIO

_CONTAINERS = (dict, list, set)


def require_saveable(name: str, holder: object) -> None:
    if not isinstance(holder, _CONTAINERS) and not (
        hasattr(holder, "state_dict") and hasattr(holder, "load_state_dict")
    ):
        raise TypeError(
            f"ctx.state() cannot restore {name}, a {type(holder).__name__}: give a dict, a list, a set, "
            "or an object with state_dict() and load_state_dict()"
        )


def capture(objects: dict[str, Any]) -> dict[str, Any]:
    states = {name: each.state_dict() if hasattr(each, "state_dict") else each for name, each in objects.items()}
    generators: dict[str, Any] = {"python": random.getstate()}
    if "numpy.random" in sys.modules:
        generators["numpy"] = sys.modules["numpy.random"].get_state()
    if torch := sys.modules.get("torch"):
        generators["torch"] = torch.get_rng_state()
        if torch.cuda.is_initialized():
            generators["cuda"] = torch.cuda.get_rng_state()
    return {"states": states, "generators": generators}


def array_bytes(value: object) -> int:
    if isinstance(value, dict | list | tuple):
        return sum(map(array_bytes, value.values() if isinstance(value, dict) else value))
    return int(getattr(value, "nbytes", 0))


def codec() -> str:
    """torch's format can be loaded onto another device."""
    return "torch" if "torch" in sys.modules else "pickle"


def dump(captured: dict[str, Any], file: BinaryIO) -> None:
    if codec() == "torch":
        sys.modules["torch"].save(captured, file, pickle_protocol=pickle.HIGHEST_PROTOCOL)
    else:
        pickle.dump(captured, file, pickle.HIGHEST_PROTOCOL)


def load(path: Path, saved_codec: str) -> dict[str, Any]:
    """The file is the task's own, from its private folder."""
    if saved_codec == "torch":
        import torch

        return dict(torch.load(path, "cpu", weights_only=False))
    with path.open("rb") as file:
        return dict(pickle.load(file))


def restore(objects: dict[str, Any], states: dict[str, Any]) -> None:
    for name in (name for name in objects if name in states):
        holder = objects[name]
        if hasattr(holder, "load_state_dict"):
            holder.load_state_dict(states[name])
        elif isinstance(holder, dict):
            saved = {key: _placed_like(holder.get(key), value) for key, value in states[name].items()}
            holder.clear()
            holder.update(saved)
        elif isinstance(holder, list):
            holder[:] = [_placed_like(holder[0] if holder else None, value) for value in states[name]]
        else:
            holder.clear()
            holder.update(states[name])


def _placed_like(present: Any, saved: Any) -> Any:
    torch = sys.modules.get("torch")
    return saved.to(present.device) if torch and torch.is_tensor(present) and torch.is_tensor(saved) else saved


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
