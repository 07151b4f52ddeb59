"""The calls of torch.distributed, through which every framework transfers and waits.

The methods of ProcessGroup and Work are wrapped, and not the module's functions. Those are left as torch.compile
knows them, and a program that imported one by name is seen too.
"""

import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from freeride.hooks import compiler
from freeride.hooks.gpu import current_gpu_index
from freeride.hooks.patches import Patches
from freeride.hooks.peers.notifications import Address
from freeride.hooks.watcher import Call, Part, Posted, watcher

POINT_TO_POINT = ("send", "recv", "recv_anysource")
# Each version of torch has some of these.
COLLECTIVES = (
    *("allreduce", "allreduce_coalesced", "reduce", "broadcast", "barrier", "gather", "scatter"),
    *("allgather", "allgather_coalesced", "_allgather_base", "allgather_into_tensor_coalesced"),
    *("all_gather_single", "all_gather_single_coalesced", "alltoall", "alltoall_base", "all_to_all_single"),
    *("reduce_scatter", "_reduce_scatter_base", "reduce_scatter_tensor_coalesced"),
    *("reduce_scatter_single", "reduce_scatter_single_coalesced"),
)
# In a larger group, each member would send too many notifications.
MOST_MEMBERS_WITH_NOTIFICATIONS = 16
SENDS, RECEIVES = ">", "<"

_posted: weakref.WeakKeyDictionary[Any, Posted] = weakref.WeakKeyDictionary()  # by the Work that is waited for


class _Fusing(threading.local):
    """The calls since _start_coalescing, which NCCL makes as one at _end_coalescing."""

    calls: list[tuple[str, Any, tuple[Any, ...]]] | None = None


_fusing = _Fusing()


def install(patches: Patches) -> None:
    distributed = sys.modules["torch.distributed"]
    wrappers: dict[str, Any] = dict.fromkeys((*POINT_TO_POINT, *COLLECTIVES), _posting)
    wrappers |= {"_start_coalescing": _starting_to_fuse, "_end_coalescing": _ending_to_fuse}
    for name, wrapper in wrappers.items():
        if run := getattr(distributed.ProcessGroup, name, None):
            patches.set(distributed.ProcessGroup, name, _as_method(name, wrapper(name, run)))
    work = distributed.distributed_c10d.Work
    patches.set(work, "wait", _as_method("wait", _waiting(work.wait)))


def _as_method(name: str, wrapper: Any) -> Any:
    # By this name pybind11 knows a call back from the wrapper, which it would else take for a subclass's override.
    wrapper.__code__ = wrapper.__code__.replace(co_name=name)
    wrapper.__name__ = name
    return compiler.hidden(wrapper)


def _posting(name: str, run: Callable[..., Any]) -> Callable[..., Any]:
    def post(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not watcher.is_wanted():
            return run(self, *args, **kwargs)
        values = (*args, *kwargs.values())
        if _fusing.calls is not None:
            _fusing.calls.append((name, self, values))
            return run(self, *args, **kwargs)
        blocks = name not in POINT_TO_POINT and not getattr(values[-1] if values else None, "asyncOp", True)
        if blocks and not watcher.is_watching():
            return run(self, *args, **kwargs)
        posted = watcher.post(_describe, name, self, values)
        if posted and blocks and posted.call.gpu is not None:  # NCCL then runs it on the trainer's own stream
            work = watcher.wait(posted, run, self, *args, **kwargs)
        else:
            work = run(self, *args, **kwargs)
        return _remember(work, posted)

    return post


def _remember(work: Any, posted: Posted | None) -> Any:
    if posted and isinstance(work, sys.modules["torch.distributed"].distributed_c10d.Work):
        _posted[work] = posted
    return work


def _starting_to_fuse(_name: str, run: Callable[..., Any]) -> Callable[..., Any]:
    def start(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = run(self, *args, **kwargs)
        _fusing.calls = [] if watcher.is_wanted() else None
        return result

    return start


def _ending_to_fuse(_name: str, run: Callable[..., Any]) -> Callable[..., Any]:
    def end(self: Any, *args: Any, **kwargs: Any) -> Any:
        calls, _fusing.calls = _fusing.calls, None
        posted = watcher.post(_describe_fused, calls) if calls else None
        return _remember(run(self, *args, **kwargs), posted)

    return end


def _waiting(run: Callable[..., Any]) -> Callable[..., Any]:
    def wait(self: Any, *args: Any, **kwargs: Any) -> Any:
        return watcher.wait(_posted.pop(self, None), run, self, *args, **kwargs)

    return wait


class _Group(NamedTuple):
    rank: int  # within the group
    members: tuple[int, ...]  # their global ranks
    others: tuple[Address, ...] | None  # None if they are too many for notifications
    has_nccl: bool


_groups: weakref.WeakKeyDictionary[Any, _Group | None] = weakref.WeakKeyDictionary()


def _facts_of(group: Any) -> _Group | None:
    """None for a group of one, and for one that torch.distributed did not make."""
    if group in _groups:
        return _groups[group]
    distributed, facts = sys.modules["torch.distributed"], None
    members = tuple(distributed.distributed_c10d._world.pg_group_ranks.get(group, ()))
    if len(members) > 1:
        others = tuple(Address(each, group.group_name) for each in members if each != members[group.rank()])
        is_small = len(members) <= MOST_MEMBERS_WITH_NOTIFICATIONS
        # Unlike get_backend(), this names NCCL where init_process_group() was given no backend.
        has_nccl = "cuda:nccl" in distributed.get_backend_config(group)
        facts = _Group(group.rank(), members, others if is_small else None, has_nccl)
    _groups[group] = facts
    return facts


def _tensors_in(values: Any) -> Iterator[Any]:
    for value in values:
        if isinstance(value, list | tuple):
            yield from _tensors_in(value)
        elif isinstance(value, sys.modules["torch"].Tensor):
            yield value


def gpu_of(facts: _Group, tensors: list[Any]) -> int | None:
    """Call.gpu. A group may have gloo for tensors on the host, and NCCL for those on the GPU."""
    if not facts.has_nccl:
        return None
    if not tensors:
        return current_gpu_index()
    return tensors[0].device.index if tensors[0].is_cuda else None


def _describe(name: str, group: Any, values: tuple[Any, ...]) -> Call | None:
    if (facts := _facts_of(group)) is None:
        return None
    tensors = list(_tensors_in(values))
    size_bytes = sum(tensor.nbytes for tensor in tensors if not tensor.is_sparse)
    part = _part(name, facts, values)._replace(size_bytes=size_bytes)
    return Call(name, (part,), gpu_of(facts, tensors), name in POINT_TO_POINT)


def _part(name: str, facts: _Group, values: tuple[Any, ...]) -> Part:
    if name in ("send", "recv"):
        peer = facts.members[next(value for value in values if isinstance(value, int))]
        own, matching = (SENDS, RECEIVES) if name == "send" else (RECEIVES, SENDS)
        return Part((Address(peer, own),), (Address(peer, matching),), is_send=name == "send")
    if name == "recv_anysource" or facts.others is None:
        return Part()
    root = getattr(values[-1], "rootRank", None) if name in ("broadcast", "scatter") else None
    if root is None:
        return Part(facts.others, facts.others)
    if root == facts.rank:
        return Part(facts.others, ())
    return Part((), tuple(address for address in facts.others if address.rank == facts.members[root]))


def _describe_fused(made: list[tuple[str, Any, tuple[Any, ...]]]) -> Call | None:
    calls = [call for each in made if (call := _describe(*each))]
    if not calls:
        return None
    name = "+".join(sorted({call.name for call in calls}))
    parts = tuple(part for call in calls for part in call.parts)
    return Call(name, parts, calls[0].gpu, all(call.is_point_to_point for call in calls))
