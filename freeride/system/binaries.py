"""Where the files lie that are built from native/."""

from pathlib import Path

_FOLDER = Path(__file__).parent.parent / "_native"
CORE_LIBRARY = _FOLDER / "libfreeride.so"
GATE_LIBRARY = _FOLDER / "libfreeride_gate.so"
GUARD_LIBRARY = _FOLDER / "libfreeride_guard.so"
SUPERVISOR = _FOLDER / "freeride-supervisor"
