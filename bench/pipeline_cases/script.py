"""What one rank does in an iteration, recorded from its framework: its computations, calls and waits, in order."""

import contextlib
import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed
from torch.distributed import ProcessGroup
from torch.distributed.distributed_c10d import Work

from freeride.demo.engine import Trainer
from freeride.hooks.adapters import distributed
from freeride.hooks.patches import Patches
from freeride.hooks.peers.notifications import Address

CALLS = ("send", "recv", "allreduce", "broadcast")


@dataclasses.dataclass
class Operation:
    name: str
    group: Any
    tensor: torch.Tensor  # as it went in; once it has been waited for, `result` is what came out
    arguments: tuple[Any, ...]  # those after the tensors
    result: torch.Tensor | None = None

    @property
    def is_collective(self) -> bool:
        return self.name not in ("send", "recv")

    @functools.cached_property
    def peers(self) -> list[int]:
        members = torch.distributed.get_process_group_ranks(self.group)
        if self.is_collective:
            return [rank for rank in members if rank != torch.distributed.get_rank()]
        return [members[self.arguments[0]]]


@dataclasses.dataclass
class Post:
    number: int  # from 1
    operations: list[Operation]
    is_fused: bool
    # For each operation: the peers that it waits for, and the number of the post that matches it in each.
    needs: list[dict[int, int]] = dataclasses.field(default_factory=list)

    @functools.cached_property
    def tells(self) -> list[Address]:
        """Whom the hooks notify of it."""
        calls = (
            distributed._describe(each.name, each.group, ([each.tensor], *each.arguments)) for each in self.operations
        )
        return [address for call in calls if call for address in call.parts[0].tells]

    def describe(self) -> list[list[Any]]:
        return [[each.name, each.group.group_name, each.peers] for each in self.operations]


class Wait(NamedTuple):
    post: Post


Step = str | Post | Wait  # a string is a computation: forward, backward or update


def call(group: Any, name: str, *arguments: Any) -> Any:
    """Torch's own method, past the hooks and past intercept()."""
    return _ORIGINALS[name](group, *arguments)


_ORIGINALS = {name: getattr(ProcessGroup, name) for name in (*CALLS, "_start_coalescing", "_end_coalescing")}


def make(operations: list[Operation], is_fused: bool) -> Any:
    """Makes the operations as torch.distributed would have, and returns their Work."""
    first = operations[0]
    if is_fused:
        call(first.group, "_start_coalescing", first.tensor.device)
    works = [call(each.group, each.name, [each.tensor], *each.arguments) for each in operations]
    return call(first.group, "_end_coalescing", first.tensor.device) if is_fused else works[0]


def intercept(patches: Patches, post: Callable[[list[Operation], bool], Any], wait: Callable[..., Any]) -> None:
    """`post` gets each call, or fused batch, in place of torch. `wait` gets a Work, and torch's own wait for it."""
    batch: list[Operation] | None = None
    work_wait = Work.wait

    def method(name: str) -> Callable[..., Any]:
        def intercepted(group: Any, tensors: list[torch.Tensor], *arguments: Any) -> Any:
            if group.size() == 1:
                return call(group, name, tensors, *arguments)
            operation = Operation(name, group, tensors[0], arguments)
            if batch is None:
                return post([operation], False)
            batch.append(operation)
            return None

        return intercepted

    def start(group: Any, device: Any) -> None:
        nonlocal batch
        batch = []

    def end(group: Any, device: Any) -> Any:
        nonlocal batch
        operations, batch = batch, None
        return post(operations, True)

    for name in CALLS:
        patches.set(ProcessGroup, name, method(name))
    patches.set(ProcessGroup, "_start_coalescing", start)
    patches.set(ProcessGroup, "_end_coalescing", end)
    patches.set(Work, "wait", lambda work, *arguments: wait(work, lambda: work_wait(work, *arguments)))


@contextlib.contextmanager
def recording(trainer: Trainer) -> Iterator[list[Step]]:
    steps: list[Step] = []
    under_way: dict[Any, tuple[Post, list[Operation]]] = {}
    patches = Patches()

    def finish(post: Post, operations: list[Operation]) -> None:
        steps.append(Wait(post))
        for kept, made in zip(post.operations, operations, strict=True):
            kept.result = made.tensor.detach().clone()

    def post(operations: list[Operation], is_fused: bool) -> Any:
        kept = [dataclasses.replace(each, tensor=each.tensor.detach().clone()) for each in operations]
        earlier_posts = sum(isinstance(step, Post) for step in steps)
        posted = Post(earlier_posts + 1, kept, is_fused)
        steps.append(posted)
        if (work := make(operations, is_fused)) is None:
            finish(posted, operations)
        else:
            under_way[work] = posted, operations
        return work

    def wait(work: Any, wait_for_it: Callable[[], Any]) -> Any:
        result = wait_for_it()
        if work in under_way:
            finish(*under_way.pop(work))
        return result

    def computing(label: str, run: Callable[..., Any]) -> Callable[..., Any]:
        def noted(*args: Any, **kwargs: Any) -> Any:
            steps.append(label)
            return run(*args, **kwargs)

        return noted

    intercept(patches, post, wait)
    trainer.wrap_compute(patches, computing)
    try:
        yield steps
    finally:
        patches.undo()


def match(posts: list[Post], described: list[list[list[list[Any]]]]) -> None:
    """Fills in `needs`, from every rank's described posts. The n-th send to a rank meets its n-th receive."""
    own_rank = torch.distributed.get_rank()
    numbers: dict[tuple[int, str, str], list[int]] = defaultdict(list)
    for rank, its_posts in enumerate(described):
        for number, operations in enumerate(its_posts, 1):
            for name, group_name, peers in operations:
                if own_rank in peers:
                    numbers[rank, name, group_name].append(number)
    matching = {"send": "recv", "recv": "send"}
    for post in posts:
        for each in post.operations:
            name = matching.get(each.name, each.name)
            found = {peer: numbers[peer, name, each.group.group_name].pop(0) for peer in each.peers}
            post.needs.append({} if each.name == "send" else found)  # a small send waits for nobody
