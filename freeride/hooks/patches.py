"""Replacements of attributes that can be taken back."""

from typing import Any

_ABSENT = object()


class Patches:
    def __init__(self) -> None:
        self._made: list[tuple[object, str, object, object]] = []

    def set(self, holder: object, name: str, replacement: Any) -> None:
        previous = vars(holder).get(name, _ABSENT)
        setattr(holder, name, replacement)
        self._made.append((holder, name, previous, replacement))

    def undo(self) -> None:
        """Leaves in place what someone else has wrapped since, so replacements must be able to go inert."""
        while self._made:
            holder, name, previous, replacement = self._made.pop()
            if vars(holder).get(name) is not replacement:
                continue
            if previous is _ABSENT:
                delattr(holder, name)
            else:
                setattr(holder, name, previous)
