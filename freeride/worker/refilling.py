"""Restores state in place, so that a variable that names an array or a list inside it sees the saved values.

When a loop begins, the objects in the state are noted by their paths. A snapshot says which of its objects are still
those. A resume notes the same paths, refills just those objects, and takes any others as new. So an array that a step
has replaced in the state keeps its old values, as it did the first time.
"""

import random
import sys
import types
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

KeyPath = tuple[Any, ...]
_SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})
_ARRAYS = (("numpy", "ndarray"), ("torch", "Tensor"), ("cupy", "ndarray"))
_NOT_DATA = (type, types.FunctionType, types.ModuleType)


def _is_instance_of(value: object, module: str, name: str) -> bool:
    """This does not import the module."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


def _is_array(value: object) -> bool:
    return any(_is_instance_of(value, module, name) for module, name in _ARRAYS)


def _is_only_its_attributes(value: object) -> bool:
    """True for a dataclass, say, and false for whatever is pickled in a way of its own."""
    if not hasattr(value, "__dict__") or hasattr(value, "__slots__") or isinstance(value, _NOT_DATA):
        return False
    methods = ("__reduce_ex__", "__reduce__", "__getstate__")
    is_pickled_plainly = all(getattr(type(value), name) is getattr(object, name) for name in methods)
    return (is_pickled_plainly and not hasattr(value, "__setstate__")) or isinstance(value, types.SimpleNamespace)


def _children(value: Any) -> Iterable[tuple[Any, Any]]:
    if hasattr(value, "load_state_dict"):
        return ()
    if isinstance(value, dict):
        return value.items()
    if isinstance(value, list | tuple | deque):
        return () if _SCALARS.issuperset(map(type, value)) else enumerate(value)
    return vars(value).items() if _is_only_its_attributes(value) else ()


def _walk(holders: dict[str, Any]) -> Iterator[tuple[KeyPath, Any]]:
    """Yields each object that is not a scalar once, with the keys that lead to it."""
    seen: set[int] = set()
    waiting: deque[tuple[KeyPath, Any]] = deque(((name,), holder) for name, holder in holders.items())
    while waiting:
        path, value = waiting.popleft()
        if id(value) not in seen:
            seen.add(id(value))
            yield path, value
            waiting.extend(((*path, key), child) for key, child in _children(value) if type(child) not in _SCALARS)


def _reference(value: object) -> Callable[[], Any]:
    """An array that the task lets go of must not be kept in memory."""
    return weakref.ref(value) if _is_array(value) else lambda: value


class Originals:
    """The objects that were in the state when a loop began."""

    def __init__(self, holders: dict[str, Any]) -> None:
        self._by_path = {path: _reference(value) for path, value in _walk(holders) if not isinstance(value, tuple)}

    def __contains__(self, value: object) -> bool:
        return any(reference() is value for reference in self._by_path.values())

    def still_in(self, holders: dict[str, Any]) -> list[tuple[KeyPath, Any]]:
        """Lists the originals that are still in the state, each with its path at the start of the loop.

        The list is pickled together with the state, so after loading it refers to the very objects in that state.
        """
        paths = {id(reference()): path for path, reference in self._by_path.items() if len(path) > 1}
        if not paths:
            return []
        return [(paths[id(value)], value) for _, value in _walk(holders) if id(value) in paths]

    def restore(self, holders: dict[str, Any], states: dict[str, Any], kept: list[tuple[KeyPath, Any]] | None) -> None:
        """`kept` is what still_in() gave. Version 1 did not save it, so objects are matched by where they are."""
        targets = {}
        for path, saved in _walk(states) if kept is None else kept:
            if path in self._by_path and type(original := self._by_path[path]()) is type(saved):
                targets[id(saved)] = original
        names = [name for name in holders if name in states]
        containers = [name for name in names if not hasattr(holders[name], "load_state_dict")]
        refill = _Refill(targets | {id(states[name]): holders[name] for name in containers})
        for name in names:
            if name in containers:
                refill.merged(states[name], None)
            else:
                holders[name].load_state_dict(states[name])


class _Refill:
    """Copies saved objects into their targets, which are the task's own objects. One with no target is taken as new."""

    def __init__(self, targets: dict[int, Any]) -> None:
        self._targets = targets  # by the id of the saved object
        self._done: dict[int, tuple[Any, Any]] = {}  # keeps each saved object too, so that its id is not used again

    def merged(self, saved: Any, present: Any) -> Any:
        """Returns the object that stands for `saved` from now on.

        `present` is what the task has in its place. It matters only for a new tensor, which goes to its device.
        """
        if type(saved) in _SCALARS:
            return saved
        if id(saved) not in self._done:
            target = self._targets.get(id(saved), saved)
            self._done[id(saved)] = saved, target  # for an object that contains itself
            filled = self._fill(target, saved, present if target is saved else target)
            self._done[id(saved)] = saved, filled
        return self._done[id(saved)][1]

    def _fill(self, target: Any, saved: Any, present: Any) -> Any:
        if _is_array(saved):
            return _filled_array(target, saved, present)
        if not (children := list(_children(saved))):
            return saved if target is saved else _filled_leaf(target, saved)
        replaced = dict(_children(present))
        first_replaced = replaced.get(0)  # a list may have grown, and its new items belong where its first one is
        values = {key: self.merged(child, replaced.get(key, first_replaced)) for key, child in children}
        if target is saved and all(values[key] is child for key, child in children):
            return saved
        if isinstance(saved, tuple):
            make = getattr(saved, "_make", type(saved))  # a named tuple has the former
            return make(values.values())
        if isinstance(saved, list | deque):
            return _filled_leaf(target, list(values.values()))
        mapping = target if isinstance(saved, dict) else vars(target)
        mapping.clear()
        mapping.update(values)
        return target


def _filled_array(target: Any, saved: Any, present: Any) -> Any:
    is_a_tensor = _is_instance_of(saved, "torch", "Tensor")
    if target is saved or (target.shape, target.dtype) != (saved.shape, saved.dtype):
        if is_a_tensor and _is_instance_of(present, "torch", "Tensor"):
            return saved.to(present.device)
        return saved
    if is_a_tensor:
        if not target.is_sparse and 0 in target.stride():  # its elements share memory, so torch would refuse
            return saved.to(target.device)
        target.data.copy_(saved.data)
    elif getattr(target.flags, "writeable", True):
        target[...] = saved
    return target


def _filled_leaf(target: Any, saved: Any) -> Any:
    """Returns `saved` itself if it is of a kind that cannot be refilled."""
    if hasattr(target, "load_state_dict") and hasattr(saved, "state_dict"):
        target.load_state_dict(saved.state_dict())
    elif isinstance(target, list | deque | bytearray):
        target.clear()
        target.extend(saved)
    elif isinstance(target, dict | set):
        target.clear()
        target.update(saved)
    elif isinstance(target, random.Random):
        target.setstate(saved.getstate())
    elif _is_instance_of(target, "numpy.random", "Generator"):
        target.bit_generator.state = saved.bit_generator.state
    elif _is_instance_of(target, "numpy.random", "RandomState") or _is_instance_of(target, "torch", "Generator"):
        target.set_state(saved.get_state())
    elif _is_only_its_attributes(target):
        vars(target).clear()
    else:
        return saved
    return target
