import ctypes
import subprocess
import time

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from freeride.bus import native
from freeride.bus.page import Page, Role
from freeride.errors import ProtocolError
from tests.helpers import ROOT

SECOND_NS = 10**9
ACTIONS = ["open", "close", "grant", "revoke", "run_queue", "lend", "pass on", "freeze", "thaw"]


def test_the_first_queued_task_owns_a_bubble_from_its_first_instant(page):
    assert page.open(page.epoch, SECOND_NS)
    assert (page.epoch, page.owner) == (1, 1)
    assert page.close() > 0
    assert (page.epoch, page.owner, page.fields.bubble_count) == (2, native.NOBODY, 1)


def test_a_bubble_shorter_than_the_margin_is_not_lent(page):
    page.slot(1).margin_ns = SECOND_NS
    page.open(page.epoch, SECOND_NS)
    assert page.owner == native.NOBODY


def test_a_late_open_loses_against_a_close(page):
    ticket = page.epoch
    assert page.close() == 0
    assert page.open(ticket, SECOND_NS) == 0
    assert page.open_bubble() is None


def test_a_late_extension_does_not_lengthen_the_next_lease(page):
    page.open(page.epoch, SECOND_NS)
    stale_epoch = page.epoch
    page.close()
    page.open(page.epoch, 2_000_000)
    assert not page.grant(stale_epoch, 1, time.monotonic_ns() + 100 * SECOND_NS)
    time.sleep(0.003)
    assert not page.await_lease(1, 0, False, time.monotonic_ns())


def test_a_step_waits_for_a_lease_that_it_fits_or_else_the_longest(page):
    page.fields.longest_ns = 100 * SECOND_NS
    page.open(page.epoch, 10 * SECOND_NS)
    fits = lambda need_s: page.await_lease(1, need_s * SECOND_NS, False, time.monotonic_ns())  # noqa: E731
    assert [fits(5), fits(20), fits(500)] == [True, False, False]
    page.close()
    page.open(page.epoch, 100 * SECOND_NS)
    assert fits(500)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.tuples(st.sampled_from(ACTIONS), st.integers(0, 3), st.integers(0, 9))))
def test_nobody_owns_a_closed_device_or_takes_anothers_lease(page, actions):
    page.close()
    page.fields.run_queue, page.fields.longest_ns = 1, 10 * SECOND_NS
    for owner in range(1, native.SLOTS + 1):
        page.clear_slot(owner)
    for action, age, owner in actions:
        epoch, before = max(0, page.epoch - age), page.owner
        if action == "open":
            page.open(epoch, SECOND_NS)
        elif action == "close":
            page.close()
            assert page.epoch % 2 == 0
        elif action == "grant":
            page.grant(epoch, owner, time.monotonic_ns() + SECOND_NS)
            assert before in (native.NOBODY, page.owner)
        elif action == "revoke":
            page.revoke(epoch << 32 | owner)
        elif action == "run_queue":
            page.fields.run_queue = (page.fields.run_queue << 4 | owner) & 0xFFFF
        elif action == "lend":
            page.lend(epoch, age % 2 * (time.monotonic_ns() + SECOND_NS))
        elif action == "pass on":
            page.await_lease(1 + owner % native.SLOTS, 2 * SECOND_NS, True, 0)
        else:
            page.freeze(1 + owner % native.SLOTS, action == "freeze")
        assert page.owner == native.NOBODY or not page.slot(page.owner).frozen
        assert page.epoch % 2 or page.owner == native.NOBODY
        assert page.owner <= native.SLOTS


def test_roles_are_held_until_resigned(page):
    first, second = Page(page.path), Page(page.path)
    assert first.claim(Role.TRAINER)
    assert not second.claim(Role.TRAINER)
    assert page.is_claimed_by_another(Role.TRAINER)
    first.resign()
    assert not page.is_claimed_by_another(Role.TRAINER)
    second.resign()


def test_a_page_of_another_version_is_refused(page):
    page.fields.version += 1
    with pytest.raises(ProtocolError, match="another version"):
        Page(page.path)


def test_every_field_and_constant_of_the_mirror_is_where_the_header_has_it(tmp_path):
    structures = {
        "fr_bubble": native.BubbleFields,
        "fr_preemption": native.PreemptionFields,
        "fr_iteration": native.IterationFields,
        "fr_gpu_user": native.GpuUserFields,
        "fr_lane": native.LaneFields,
        "fr_program": native.ProgramFields,
        "fr_slot": native.SlotFields,
        "fr_page": native.PageFields,
    }
    checks = [f"FR_{name} == {value}u" for name, value in vars(native).items() if name.isupper() and type(value) is int]
    for name, mirror in structures.items():
        checks.append(f"sizeof({name}) == {ctypes.sizeof(mirror)}")
        for field, _ in mirror._fields_:
            checks.append(f"offsetof({name}, {field}) == {getattr(mirror, field).offset}")
            checks.append(f"sizeof((({name} *)0)->{field}) == {getattr(mirror, field).size}")
    lines = [
        "#include <stddef.h>",
        '#include "page/page.h"',
        *(f'_Static_assert({each}, "{each}");' for each in checks),
    ]
    command = ["cc", "-fsyntax-only", f"-I{ROOT}/native", "-xc", "-"]
    result = subprocess.run(command, input="\n".join(lines), capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
