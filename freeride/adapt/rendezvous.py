"""What the ranks must agree on even if some take no part, settled in the job's store. Nothing here is a collective."""

import itertools
import json
import os
import time
from typing import NamedTuple

import torch.distributed
from torch._C._distributed_c10d import PrefixStore

from freeride.adapt.transport import Address
from freeride.errors import FreeRideError

POLL_S = 0.01
_AGREED = "agreed"
_rendezvous_count = itertools.count()


class Member(NamedTuple):
    address: Address
    stage: int
    layout: str  # the same on all ranks of a job that can adapt


class Rendezvous:
    """A rank's nth rendezvous is with every other rank's nth."""

    def __init__(self) -> None:
        self.rank, self._ranks = torch.distributed.get_rank(), torch.distributed.get_world_size()
        prefix = f"freeride/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_rendezvous_count)}"
        self._store = PrefixStore(prefix, torch.distributed.distributed_c10d._get_default_store())

    def refuse(self, reason: str) -> None:
        """Spares the others their wait."""
        self.settle("outcome", f"on rank {self.rank}, {reason}")

    def join(self, member: Member, patience_s: float) -> None:
        """Raises on all ranks or on none.

        Ranks come at the end of an iteration. Nobody can end a later one meanwhile, so those who meet count alike.
        """
        self._store.set(f"member/{self.rank}", json.dumps(member))
        if self._store.add("present", 1) == self._ranks:
            layouts = sorted({member.layout for member in self.members().values()})
            self.settle("outcome", _AGREED if len(layouts) == 1 else f"the ranks differ: {'; '.join(layouts)}")
        deadline_s = time.monotonic() + patience_s
        while not self._store.check(["outcome"]) and time.monotonic() < deadline_s:
            time.sleep(POLL_S)
        outcome = self.settle("outcome", "not every rank called attach(..., adapt=True) before the same iteration")
        if outcome != _AGREED:
            raise FreeRideError(outcome)

    def members(self, ranks: list[int] | None = None) -> dict[int, Member]:
        ranks = list(range(self._ranks)) if ranks is None else ranks
        found = map(json.loads, self._store.multi_get([f"member/{rank}" for rank in ranks]))
        return {rank: Member(Address(*address), *rest) for rank, (address, *rest) in zip(ranks, found, strict=True)}

    def settle(self, question: str, answer: str) -> str:
        """The first answer that any rank gave."""
        return bytes(self._store.compare_set(question, "", answer)).decode()
