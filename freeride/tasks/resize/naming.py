"""Gives each resized image a file name of its own."""

from collections import Counter
from pathlib import Path
from typing import Any

from freeride.tasks.files import checks
from freeride.tasks.files.batches import Remaining


def plan_outputs(
    sources: list[Path], folder: Path, out: Path, format: str | None, watermark: Path | None
) -> dict[Path, Path]:
    """Returns the destination of each source. If a.png and a.jpg both want a.png, they get a.png.png and a.jpg.png."""

    def named(source: Path, stem: str) -> Path:
        suffix = {"png": ".png", "jpeg": ".jpg", None: source.suffix.lower()}[format]
        return out / source.parent.relative_to(folder) / f"{stem}{suffix}"

    claims = Counter(_folded(named(source, source.stem)) for source in sources)
    taken = set(claims)
    destinations = {}
    for source in sources:
        destination = named(source, source.stem)
        if claims[_folded(destination)] > 1:
            destination = named(source, source.name)
            number = 1
            while _folded(destination) in taken:
                number += 1
                destination = named(source, f"{source.name}-{number}")
            taken.add(_folded(destination))
        destinations[source] = destination

    inputs = {path.resolve() for path in (*sources, watermark) if path}
    for destination in destinations.values():
        checks.require(destination.resolve() not in inputs, f"{destination} is an input: give --out another folder")
    return destinations


def _folded(path: Path) -> str:
    """Some file systems do not tell names apart by their case."""
    return str(path).casefold()


class SameNames:
    """State for ctx.state() that refuses a resume if a new or removed image changes the name of a finished one."""

    def __init__(self, destinations: dict[Path, Path], remaining: Remaining[Any]) -> None:
        self._names = {str(source): destination.name for source, destination in destinations.items()}
        self._remaining = remaining

    def state_dict(self) -> dict[str, str]:
        return {source: self._names[source] for source in self._remaining.done()}

    def load_state_dict(self, state: dict[str, str]) -> None:
        for source, name in state.items():
            cause = f"the result of {source!r} needs another name, since images were added or removed"
            checks.require(self._names.get(source) == name, f"{cause}: submit the task anew")
