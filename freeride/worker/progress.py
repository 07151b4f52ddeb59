"""Where a task is in its loops, and the route by which a resume would get back there.

A resume runs the function from its top, so it meets the same loops in the same order. The route lists them: each loop
that has ended, with the state at its end, and each enclosing loop, with the state at the start of its present item.
When an item ends, the loops inside it leave the route. That is why a finished outer item is skipped whole.
"""

from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

from freeride.worker.checkpoint_format import Ending, SavedLoop, Snapshot
from freeride.worker.refilling import Originals

# A snapshot counts as at least this large against the limit on what is kept, which limits their number too.
LEAST_SNAPSHOT_BYTES = 2**20


class Route(NamedTuple):
    """A linked list, so that adding a loop costs the same however many came before."""

    last: SavedLoop | None = None
    before: "Route | None" = None
    kept_bytes: int = 0

    def then(self, loop: SavedLoop) -> "Route":
        if loop.snapshot is None or (self.last and self.last.snapshot == loop.snapshot):
            return Route(loop, self, self.kept_bytes)
        return Route(loop, self, self.kept_bytes + max(LEAST_SNAPSHOT_BYTES, loop.snapshot.size_bytes))

    def loops(self) -> list[SavedLoop]:
        found, route = [], self
        while route.last and route.before:
            found.append(route.last)
            route = route.before
        return found[::-1]


@dataclass(eq=False)
class OpenLoop:
    """A loop that has begun and not yet ended."""

    runner: object  # the thread or coroutine that takes its items
    route: Route | None  # to its start; None if a resume cannot get there
    saved: SavedLoop | None  # as a resume found it
    originals: Originals | None = None
    length: int | None = None
    keeps_its_place: bool = False  # its iterable is in the state, and has a state_dict()
    variable_read_afterwards: str | None = None  # if it sets one, a resume must take at least its last step
    done: int = 0  # items
    items_checksum: int | None = None  # of those that are done; None if they are not checked
    next_checksum: int | None = None  # the same, with the present item
    steps: int = 0  # of the whole task, when the present item began
    snapshot: Snapshot | None = None  # of that moment, if one was taken
    has_item_out: bool = False  # the task is in the body of the loop
    has_inner_loops: bool = False
    item_has_inner_loops: bool = False
    inner_route: Route | None = None  # to the end of the present item's last inner loop

    @property
    def has_had_its_last_item(self) -> bool:
        return self.done == self.length

    def route_through(self, ending: Ending) -> Route | None:
        """Returns the route to where this loop is now, or None if a resume could not get here."""
        if self.route is None:
            return None
        if ending == "run again":
            return self.route.then(SavedLoop(ending))
        if self.snapshot is None and (self.done or ending != "open"):
            return None
        return self.route.then(
            SavedLoop(ending, self.done, self.length, self.items_checksum, self.steps, self.snapshot)
        )


class Progress:
    def __init__(self, ahead: list[SavedLoop]) -> None:
        self.ahead = deque(ahead)  # the loops that a resume has yet to meet
        self.open_loops: list[OpenLoop] = []
        self.obstacle = "the state at a loop's end could not be kept"  # why the last route was lost
        self._route: Route | None = Route()  # to the end of the last outermost loop

    @property
    def can_be_saved_in_a_loop(self) -> bool:
        """Whether the task will reach a point where it can be saved, by the end of its outermost step at the latest."""
        return bool(self.open_loops) and self.open_loops[0].route is not None

    def routes(self) -> list[Route]:
        """Returns every route that a later checkpoint may build on."""
        routes = [self._route]
        for loop in self.open_loops:
            routes += [loop.route, loop.route_through("open"), loop.inner_route]
        return [route for route in routes if route]

    def open(self, runner: object) -> OpenLoop:
        route = self._route
        if self.open_loops:
            outer = self.open_loops[-1]
            if outer.runner != runner or not outer.has_item_out:
                self._overlap(outer)
            route = outer.inner_route if outer.item_has_inner_loops else outer.route_through("open")
            outer.has_inner_loops = True
        is_run_again = any(loop.saved and loop.saved.ending == "run again" for loop in self.open_loops)
        saved = self.ahead.popleft() if self.ahead and not is_run_again else None
        loop = OpenLoop(runner, route, saved)
        self.open_loops.append(loop)
        return loop

    def item_done(self, loop: OpenLoop) -> None:
        if loop is not self.open_loops[-1]:
            self._overlap(loop)
        loop.done += 1
        loop.items_checksum = loop.next_checksum
        loop.has_item_out = loop.item_has_inner_loops = False
        loop.snapshot = loop.inner_route = None
        if loop.has_had_its_last_item:
            self.note_the_last_step(loop)

    def note_the_last_step(self, loop: OpenLoop) -> None:
        if loop.variable_read_afterwards:
            self.lose_the_route(loop, f"`{loop.variable_read_afterwards}` is set in a loop's steps, and read after it")

    def lose_the_route(self, loop: OpenLoop, cause: str) -> None:
        if loop.route:
            self.obstacle = cause
        loop.route = loop.inner_route = None

    def close(self, loop: OpenLoop, ending: Ending) -> Route | None:
        """Returns the route to its end."""
        if loop is not self.open_loops[-1]:
            self._overlap(loop)
        self.open_loops.remove(loop)
        route = loop.route_through(ending)
        if self.open_loops:
            self.open_loops[-1].inner_route = route
            self.open_loops[-1].item_has_inner_loops = True
        else:
            self._route = route
        return route

    def _overlap(self, first: OpenLoop) -> None:
        """Loops that advance side by side, as in zip() or in two coroutines, have no one place to go back to."""
        for loop in self.open_loops[self.open_loops.index(first) :]:
            self.lose_the_route(loop, "two loops have advanced side by side")
