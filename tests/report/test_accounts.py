"""The history's format, spelt out, and the sums that are made of it. Version 1 must open in every later version."""

import json
import os
import re
import threading
import time

import pytest

from freeride.agents import ledger
from freeride.bus.iterations import MOST_LENT_PPM, is_lent
from freeride.bus.page import Iteration
from freeride.cli import main
from freeride.report import accounts
from freeride.store import history_reader, history_writer
from freeride.store.records import Record, Request
from tests.helpers import eventually

pytestmark = pytest.mark.lane("untimed")

# 101 hours of training, all beside a task. It would have taken 100 alone.
RUN = """{"format_version": 1, "id": "1700000000-0a", "node": "alpha", "started_ns": 1700000000000000000,
"updated_ns": 1700363600000000000, "clock_offset_ns": 1700000000000000000,
"devices": [{"id": "GPU-0a", "name": "Some GPU", "stage": 2, "lends": false, "room_bytes": 1073741824,
    "host_room_bytes": 2147483648, "trainer_peak_bytes": 4294967296, "warm_up": {"trained_ns": 1000},
    "census": {"bubble_ns": 9, "kinds": {"fill": {"count": 1, "total_ns": 9, "median_ns": 9, "longest_ns": 9}}},
    "totals": {"trained_ns": 363600000000000, "shared_ns": 363600000000000, "iterations": 9000, "bubbles": 18000,
        "bubble_ns": 144000000000000, "usable_ns": 143000000000000, "lent_ns": 108000000000000, "steps": 1000000,
        "alone_ns": 1000000000000, "extra_ns": 10000000000, "variance_ns2": 1000000000000000000,
        "energy_mj": 145443000000, "energy_ns": 363610000000000,
        "alone_energy_mj": 3000000, "alone_energy_ns": 10000000000},
    "tasks": [{"id": "t6b2e8f3f9a61c0", "number": 1, "name": "rank", "totals": {"lent_ns": 108000000000000,
        "steps": 1000000, "energy_mj": 145440000000, "energy_ns": 363600000000000}}]}],
"timelines": {"GPU-0a": {"bubbles_us": [[100, 40, 0], [200, 50, 60, 1, 45]], "slices_ns": [[150000, 90000, 45000]]}}}"""


@pytest.fixture
def folder(paths):
    paths.state.mkdir(parents=True)
    (made := history_writer.folder(paths.state)).mkdir(mode=0o700)
    (made / "1700000000-0a.json").write_text(RUN)
    return made


@pytest.fixture
def report(capsys):
    def run(*arguments):
        with pytest.raises(SystemExit) as ending:
            main(list(arguments))
        return ending.value.code or 0, *capsys.readouterr()

    return run


def test_a_history_of_version_1_gives_the_accounts(folder, report):
    prices = ["--price=4", "--side-price=0.2", "--side-speed=0.25"]
    told = json.loads(report("report", "--json", *prices)[1])
    expected = {
        "bubble_share": 40 / 101,
        "harvest": 0.75,
        "slowdown": 0.01,
        "slowdown_high": 0.01 + 0.00196 * 1.01,
        "lost_s": 3600,
        "net_gain_hours": 29,
        "net_gain": 0.29,
        "net_gain_dollars": 116,
        "energy_j": 145443000,
        "paper_saving": (0.2 * 30 / 0.25 - 4 * 1) / (4 * 100),
    }
    assert {key: told["total"][key] for key in expected} == pytest.approx(expected)
    assert told["total"]["net_gain_hours_low"] < 29 < told["total"]["net_gain_hours_high"]
    assert (told["schema_version"], told["devices"][0]["stage"]) == (1, 2)
    (task,) = told["tasks"]
    # 400 W beside the task, and 300 W alone.
    assert (task["energy_j_per_step"], task["extra_energy_j_per_step"]) == pytest.approx((145.44, 36.36))
    text = report("report", *prices)[1]
    assert "Net gain: 29.00 GPU hours" in text and "$116.00" in text and "Estimated: side work is the time lent" in text


def test_a_step_time_counts_work_done_and_not_time_lent(folder, report):
    told = json.loads(report("report", "--json", "--step-time", "rank=72ms")[1])
    assert (told["total"]["harvest"], told["total"]["net_gain_hours"]) == pytest.approx((0.5, 19))
    assert told["tasks"][0]["side_work_from"] == "steps"


@pytest.mark.parametrize(
    ("changes", "hours"),
    [({"alone_ns": 0}, None), ({"alone_ns": 0, "shared_ns": 0}, 30), ({"extra_ns": -(10**10)}, 30)],
    ids=["unmeasured", "never shared", "below zero"],
)
def test_no_slowdown_is_made_up_and_none_below_zero_is_won(folder, changes, hours):
    found, _ = history_reader.load(folder)
    dict.update(found[0].devices[0].totals, changes)
    assert accounts.settle(found, accounts.Terms())["total"]["net_gain_hours"] == hours


def test_the_trace_of_version_1(folder, report, tmp_path):
    assert report("report", "--trace", "trace.json")[0] == 0
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    spans = [(each["name"], each["ts"] - 17 * 10**14, each["dur"]) for each in events if each["ph"] == "X"]
    assert spans == [("bubble", 100, 40), ("training", 140, 60), ("bubble", 200, 50), ("rank", 200, 45)]


def test_only_time_used_is_worth_money_and_time_with_no_trainer_is_in_no_share(folder, report):
    counts = '"lent_ns": 108000000000000, "used_ns": 36000000000000, "free_used_ns": 18000000000000,'
    newer = RUN.replace('"format_version": 1', '"format_version": 2').replace('"lent_ns": 108000000000000,', counts)
    (folder / "1700000000-0a.json").write_text(newer)
    told = json.loads(report("report", "--json", "--price=4")[1])
    expected = {"lent_s": 108000, "used_s": 36000, "harvest": 0.25, "net_gain": 0.09, "net_gain_dollars": 4 * 14}
    assert {key: told["total"][key] for key in expected} == pytest.approx(expected)
    assert told["tasks"][0]["used_s"] == 54000
    assert "5.0 h ran with no trainer" in report("report")[1]


def test_every_colour_of_the_page_is_in_a_legend_and_the_newest_task_is_first(folder, report, tmp_path):
    run = json.loads(RUN)
    numbers = [3, 8, 1, 5, 2, 7, 4, 6]
    run["devices"][0]["tasks"] = [{"id": f"t{n:014}", "number": n, "name": f"job{n}", "totals": {}} for n in numbers]
    run["timelines"]["GPU-0a"]["bubbles_us"] = [[100 * at, 50, 50, n, 45] for at, n in enumerate(numbers, 1)]
    (folder / "1700000000-0a.json").write_text(json.dumps(run))
    assert report("report", "--html", "page.html")[0] == 0
    page = (tmp_path / "page.html").read_text()
    keys = dict(re.findall('<li><i class="(.*?)"></i>(.*?)</li>', page))
    assert set(re.findall('<path class="(.*?)"', page)) == keys.keys()
    assert list(keys.values())[2:-1] == [*(f"job{n}" for n in range(8, 2, -1)), "other tasks"]
    assert re.findall("<td>job(.)", page) == list("87654321")


def test_damaged_and_newer_files_are_passed_over_aloud(folder, report):
    (folder / "cut.json").write_text(RUN[:200])
    (folder / "odd.json").write_text(RUN.replace('"steps": 1000000', '"steps": []'))
    (folder / "newer.json").write_text(RUN.replace('"format_version": 1', '"format_version": 99'))
    exit_code, out, errors = report("report", "--json")
    assert (exit_code, json.loads(out)["total"]["iterations"]) == (0, 9000)
    assert (errors.count("is damaged"), errors.count("from a newer FreeRide")) == (2, 1)


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ("report --price 0", "above zero"),
        ("report --price nan", "above zero"),
        ("report --side-price 1", "give both"),
        ("report --since soon", "not a duration"),
        ("report --since 1h", "no training of the last 1h"),
        ("report --step-time rank", "such as pagerank=3.5ms"),
        ("report --step-time other=1s", "no task here has the name"),
        ("report --html absent/page.html", "cannot write"),
        ("profile --gpu-memory 8 -- true", "with a unit"),
        ("profile --devices cpu:9999 -- true", "there is no core"),
        ("top", "no agent is running"),
        ("launch --metrics-port 70000 -- absent", "is not a port"),
    ],
)
def test_mistakes_get_one_clear_line(folder, report, arguments, advice):
    exit_code, out, errors = report(*arguments.split())
    assert (exit_code > 0, out, len(errors.splitlines()), advice in errors) == (True, "", 1, True)


@pytest.mark.parametrize("command", ["profile", "top", "report"])
def test_help_has_an_example(report, command):
    assert f"Example: freeride {command}" in report(command, "--help")[1]


def stored(name, **changes):
    fields = json.loads(RUN)
    del fields["format_version"]
    return fields | {"id": name, "node": name} | changes


def test_nodes_write_and_prune_at_once_and_a_reader_sees_only_whole_files(folder, paths):
    def node(name):
        for _ in range(10):
            (writer := history_writer.Writer(paths.state)).save(stored(name))
            writer.close()

    threads = [threading.Thread(target=node, args=[name]) for name in "bcd"]
    for thread in threads:
        thread.start()
    while any(thread.is_alive() for thread in threads):
        assert history_reader.load(folder)[1] == []
    total = accounts.settle(history_reader.load(folder)[0], accounts.Terms())["total"]
    assert total["net_gain_hours"] == pytest.approx(4 * 29)


def test_the_oldest_files_go_when_the_history_is_too_large(folder, paths):
    for age in (1, 2, 3):
        with (folder / f"{age}.json").open("wb") as file:
            file.truncate(history_writer.MOST_BYTES * 2 // 5)
        os.utime(file.name, (1000 - age, 1000 - age))
    (writer := history_writer.Writer(paths.state)).save(stored("b"))
    writer.close()
    assert sorted(path.stem for path in folder.iterdir()) == ["1", "1700000000-0a", "2", "b"]


def test_a_full_disk_leaves_the_last_copy_and_writing_goes_on(folder, paths):
    (folder / "1700000000-0a.json.new").symlink_to("/dev/full")
    (writer := history_writer.Writer(paths.state)).save(later := stored("1700000000-0a", node="later"))
    eventually(lambda: writer.has_failed)
    assert [path.read_text() for path in folder.iterdir()] == [RUN]
    writer.save(later)
    writer.close()
    assert history_reader.load(folder)[0][0].node == "later"


def add_bubble(page, open_ms, length_ms):
    count = page.fields.bubble_count
    page.fields.bubbles[count % 256] = (2 * count + 1, open_ms * 10**6, 0, (open_ms + length_ms) * 10**6)
    page.fields.bubble_count += 1


def test_the_ledger_stays_bounded_and_loses_no_time(page):
    books = ledger.Ledger(page)
    for number in range(3000):
        add_bubble(page, 1000 * (number + 1), 250)
        books.begin_run(1, Record(f"t{number}", Request("name", [], "/", False), 0))
        books.end_run(1)
    timeline = books.timeline()
    assert (books.totals["trained_ns"], books.totals["bubble_ns"]) == (2999_250 * 10**6, 750 * 10**9)
    assert (len(timeline["bubbles_us"]), len(books.describe()["tasks"])) == (ledger.BUBBLES_KEPT, ledger.TASKS_KEPT)
    assert ledger.SLICES_KEPT // 2 <= len(timeline["slices_ns"]) <= ledger.SLICES_KEPT
    assert sum(each[0] for each in timeline["slices_ns"]) == books.totals["trained_ns"]


def test_each_lease_goes_to_its_own_bubble_and_a_gap_in_the_ring_is_left_out(page):
    books = ledger.Ledger(page)
    books.begin_run(1, Record("t1", Request("name", [], "/", False), 0))
    for number, lent_ms in enumerate([0, 7, 0, 50], 1):
        add_bubble(page, 100 * number, 10)
        page.slot(1).leased_ns += lent_ms * 10**6
        page.slot(1).used_ns += lent_ms * 10**6
        books.note_leases()
    books.book_bubbles()
    assert [bubble[3:] for bubble in books.timeline()["bubbles_us"]] == [(), (1, 7000), (), (1, 10_000)]
    for number in range(5, 305):
        add_bubble(page, 100 * number, 10)
    books.book_bubbles()
    assert (books.totals["bubbles"], books.totals["trained_ns"]) == (4, 310 * 10**6)


def test_time_used_that_is_booked_late_never_overfills_a_bubble(page):
    books = ledger.Ledger(page)
    books.begin_run(1, Record("t1", Request("name", [], "/", False), 0))
    for number, used_ms in enumerate([0, 4, 0, 4], 1):
        add_bubble(page, 100 * number, 2)
        page.slot(1).leased_ns += 2 * 10**6
        page.slot(1).used_ns += used_ms * 10**6
        books.book_bubbles()
    assert [bubble[3:] for bubble in books.timeline()["bubbles_us"]] == [(), (1, 2000), (1, 2000), (1, 2000)]


def test_the_time_between_two_trainers_is_not_counted(page):
    books = ledger.Ledger(page)
    for start_ms in (1000, 900_000):
        add_bubble(page, start_ms, 10)
        add_bubble(page, start_ms + 30, 10)
        books.book_bubbles()
        books.forget_the_trainer()
    assert (books.totals["trained_ns"], books.totals["bubble_ns"]) == (80 * 10**6, 40 * 10**6)


def test_the_ledger_finds_a_slowdown_past_a_slow_start(page):
    books, page.fields.lent_ppm = ledger.Ledger(page), MOST_LENT_PPM
    for number in range(400):
        lent = is_lent(number, MOST_LENT_PPM)
        page.add_iteration(Iteration(number, 10**12 if number < 2 else 10**9 + 3 * 10**7 * lent, lent))
        books.poll(time.monotonic_ns(), node_has_tasks=True)
    assert accounts.slowdown([books.totals])["slowdown"] == pytest.approx(0.03 * 88 / 89, abs=0.001)


def test_energy_is_put_down_to_training_alone_and_to_the_task(page):
    books = ledger.Ledger(page)
    books.book_energy(1, 1)  # with no training yet
    add_bubble(page, 1000, 10)
    books.book_bubbles()
    for second, counter_mj in ((1, 500), (2, 800), (3, 1100)):
        books.book_energy(second * 10**9, counter_mj)
    books.begin_run(1, Record("t1", Request("name", [], "/", False), 0))
    for second, counter_mj in ((4, 1500), (5, 7), (6, 407)):  # the driver is reloaded
        books.book_energy(second * 10**9, counter_mj)
    assert (books.totals["energy_mj"], books.totals["alone_energy_mj"]) == (1400, 600)
    assert books.describe()["tasks"][0]["totals"] == {"energy_mj": 800, "energy_ns": 2 * 10**9}
