import dataclasses
import json
import statistics
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from freeride.cli import main
from freeride.errors import FreeRideError
from freeride.schedule.model import Job, Op, peak_in_flight
from freeride.schedule.planner import plan
from freeride.schedule.schedules import gpipe, one_f_one_b, zero_bubble
from freeride.schedule.simulator import simulate
from tests.helpers import shared_file

pytestmark = pytest.mark.lane("untimed")


def even_job(stages=4, micro_batches=12, delays_ms=None, **options):
    return Job(micro_batches, *[(10,) * stages] * 3, delays_ms or (0,) * (stages - 1), **options)


def parse(*stages):
    return [[Op(word[0], int(word[1:])) for word in ops.split()] for ops in stages]


def starts_ms(timeline, stage, kind):
    return [op.start_ms for op in timeline.ops if (op.stage, op.kind) == (stage, kind)]


@pytest.fixture
def command(capsys):
    def run(arguments):
        with pytest.raises(SystemExit) as ended:
            main(["simulate", *arguments.split()])
        return ended.value.code or 0, *capsys.readouterr()

    return run


def test_published_cases():
    for case in json.loads(shared_file("schedule-cases.json").read_text()):
        times = (tuple(case[key]) for key in ("forward_ms", "backward_ms", "weight_ms", "link_delay_ms"))
        job = Job(case["micro_batches"], *times)
        assert simulate(job, one_f_one_b(job)).iteration_ms == case["one_f_one_b_ms"], case["name"]
        assert simulate(job, zero_bubble(job)).iteration_ms == case["zero_bubble_frozen_ms"], case["name"]
        assert case["lower_bound_ms"] <= simulate(job, plan(job)).iteration_ms <= case["pipemorph_best_ms"]


@pytest.mark.parametrize(("stages", "count"), [(1, 3), (2, 1), (4, 2), (4, 12), (7, 9)])
def test_bubbles_follow_the_textbook_formula(stages, count):
    job = even_job(stages, count)
    for schedule in (gpipe(job), one_f_one_b(job)):
        timeline = simulate(job, schedule)
        assert timeline.iteration_ms == 30 * (count + stages - 1)
        assert timeline.bubble_share == pytest.approx((stages - 1) / (count + stages - 1))


def test_a_slow_link_cascades_under_fixed_schedules_and_costs_once_under_the_adaptive_one():
    healthy, slow = even_job(3, 15), even_job(3, 15, (0, 40))
    shortest_ms = 2 * 10 + 15 * 30  # the last stage never idles once its first forward is there
    assert simulate(healthy, zero_bubble(healthy)).iteration_ms == shortest_ms
    assert zero_bubble(slow) == zero_bubble(healthy)
    assert simulate(slow, zero_bubble(slow)).iteration_ms > shortest_ms + 4 * 40
    assert simulate(slow, one_f_one_b(slow)).iteration_ms == 17 * 30 + 8 * 2 * 40  # a round trip every two
    assert simulate(slow, plan(slow)).iteration_ms == shortest_ms + 40


def test_a_timeline_worked_out_by_hand():
    job = Job(2, (1, 2), (3, 4), (5, 6), (10,))
    timeline = simulate(job, parse("F0 F1 B0 W0 B1 W1", "F0 B0 F1 B1 W0 W1"))
    spans_ms = [(0, 1), (1, 2), (27, 30), (30, 35), (35, 38), (38, 43)]
    spans_ms += [(11, 13), (13, 17), (17, 19), (19, 23), (23, 29), (29, 35)]
    assert [(op.start_ms, op.end_ms) for op in timeline.ops] == spans_ms
    assert (timeline.iteration_ms, timeline.bubble_share) == (43, pytest.approx(1 - 42 / 86))


@pytest.mark.parametrize(
    ("links", "arrivals_ms"),
    [
        ({}, [40, 50, 60]),
        ({"link_transfer_ms": (25,)}, [65, 90, 115]),
        ({"serial_links": True}, [40, 70, 100]),
        ({"link_transfer_ms": (25,), "serial_links": True}, [65, 120, 175]),
    ],
)
def test_messages_queue_for_bandwidth_and_on_serial_links(links, arrivals_ms):
    job = even_job(2, 3, (30,), **links)
    assert starts_ms(simulate(job, gpipe(job)), 1, "F") == arrivals_ms


@pytest.mark.parametrize(
    ("links", "forward_ms", "backward_ms"),
    [
        ({"return_delay_ms": (0,)}, [40, 50, 60], [90, 110, 130]),
        ({"return_delay_ms": (5,), "return_transfer_ms": (25,)}, [40, 50, 60], [120, 145, 170]),
        ({"link_transfer_ms": (25,), "return_transfer_ms": (0,)}, [65, 90, 115], [175, 195, 215]),
    ],
)
def test_each_direction_has_its_own_delay_and_bandwidth(links, forward_ms, backward_ms):
    job = even_job(2, 3, (30,), **links)
    timeline = simulate(job, gpipe(job))
    assert (starts_ms(timeline, 1, "F"), starts_ms(timeline, 0, "B")) == (forward_ms, backward_ms)


def test_jitter_is_seeded_keeps_the_mean_and_is_the_same_for_every_schedule():
    job = even_job(2, 500)

    def forwards_ms(schedule, seed):
        return [op.end_ms - op.start_ms for op in simulate(job, schedule, jitter=0.2, seed=seed).ops if op.kind == "F"]

    times_ms = forwards_ms(gpipe(job), 1)
    assert times_ms == pytest.approx(forwards_ms(zero_bubble(job), 1))
    assert times_ms != pytest.approx(forwards_ms(gpipe(job), 2))
    assert (statistics.fmean(times_ms), statistics.stdev(times_ms)) == pytest.approx((10, 2), abs=0.2)


@pytest.mark.parametrize(
    ("stages", "complaint"),
    [
        (["F0 B0 F1 B1", "F0 F1 B0 B1"], "deadlocks: stage 0 waits for ever to run B0"),
        (["F0 F1 W0 B0 B1 W1", "F0 B0 W0 F1 B1 W1"], "deadlocks: stage 0 waits for ever to run W0"),
        (["F0 F1 B0 B1", "B0 F0 F1 B1"], "deadlocks"),
        (["F0 F1 B0 B0", "F0 B0 F1 B1"], "stage 0 must run each of F, B once"),
        (["F0 F1 B0 B1"], "has 1 stages"),
    ],
)
def test_broken_schedules_are_refused(stages, complaint):
    with pytest.raises(FreeRideError, match=complaint):
        simulate(even_job(2, 2), parse(*stages))


def test_warm_ups_are_the_micro_batches_in_flight():
    assert peak_in_flight(one_f_one_b(even_job(), [20, 5, 5, 1])) == [12, 5, 5, 1]
    for warm_ups in ([1, 2, 1, 1], [3, 2, 1], [3, 2, 1, 0]):
        with pytest.raises(FreeRideError, match="one warm-up a stage"):
            one_f_one_b(even_job(), warm_ups)


@pytest.mark.parametrize(
    "field",
    [
        "backward_ms",
        "weight_ms",
        "link_delay_ms",
        "max_in_flight",
        "link_transfer_ms",
        "return_delay_ms",
        "return_transfer_ms",
    ],
)
def test_a_job_checks_its_lengths(field):
    with pytest.raises(FreeRideError, match="not 2"):
        dataclasses.replace(even_job(), **{field: (1, 1)})


def test_the_command_reports_bubbles_and_gains_as_json(command):
    report = json.loads(command("--link-delay 0,0,30 --json")[1])
    assert (report["schema_version"], report["iteration_ms"], report["in_flight"]) == (1, 810, [4, 3, 2, 1])
    assert report["ops"][0] == {"stage": 0, "kind": "F", "micro_batch": 0, "start_ms": 0, "end_ms": 10}
    assert len(report["ops"]) == 4 * 12 * 2
    assert report["bubble_share"] == report["lendable_share"] == pytest.approx(1 - 360 / 810)
    assert report["net_gain"] == pytest.approx(0.85 * report["bubble_share"] - 0.01)
    adapted_ms = {name: figures["iteration_ms"] for name, figures in report["adapted"].items()}
    assert adapted_ms == {"split_backward": 420, "deeper_warm_up": 510}


def test_bubbles_too_short_to_lend_win_nothing(command):
    report = json.loads(command("--forward 0.1 --backward 0.1 --weight 0.1 --json")[1])
    assert (report["bubble_share"], report["lendable_share"], report["net_gain"]) == (pytest.approx(0.2), 0, 0)


def test_bandwidth_is_in_gigabits(command):
    report = json.loads(command("--stages 2 --micro-batches 1 --link-gbps 1 --message-size 1250000 --json")[1])
    assert report["iteration_ms"] == pytest.approx(60 + 2 * 10)


def test_a_link_takes_a_value_for_each_direction(command):
    links = "--link-delay 1,2/4 --link-gbps 1/0.5,1 --message-size 1250000"
    report = json.loads(command(f"--stages 3 --micro-batches 1 {links} --json")[1])
    assert [op["start_ms"] for op in report["ops"]] == pytest.approx([0, 128, 21, 87, 43, 53])
    assert "split_backward" in json.loads(command("--link-delay 0/30 --json")[1])["adapted"]


def test_the_command_draws_the_timeline(command, monkeypatch):
    monkeypatch.setenv("COLUMNS", "28")
    _, printed, _ = command("--stages 2 --micro-batches 4 --svg timeline.svg")
    assert printed.splitlines()[:2] == ["stage 0 Ff..BBFbbfBB.bb", "stage 1 .FBBfbbFBBfbb.."]
    assert "20.0% of the training's time is idle" in printed
    labels = [node.text for node in ElementTree.parse("timeline.svg").iterfind(".//{*}text")]
    assert "".join(label for label in labels if label.isdigit()) == "01021323" + "00112233"


@pytest.mark.parametrize(
    "arguments",
    ["--forward 0 --backward 0 --weight 0", "--forward 1e-320 --backward 0 --weight 0", "--weight 1e9"],
)
@pytest.mark.parametrize("schedule", ["gpipe", "1f1b", "zero-bubble", "adaptive"])
def test_extreme_jobs_are_simulated(command, arguments, schedule):
    for links in ("", "--link-delay 3 --serial-links --jitter 10%"):
        exit_code, printed, _ = command(f"{arguments} {links} --micro-batches 3 --schedule {schedule} --svg t.svg")
        assert (exit_code, "Bubble share" in printed, "nan" in printed) == (0, True, False)


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ("--link-delay 0,30", "one a link (3), not 2"),
        ("--link-delay 0/30/5", "takes a number"),
        ("--link-delay 0/", "takes a number"),
        ("--link-delay 0/-1", "link delay must be from 0"),
        ("--link-gbps 1/0 --message-size 1M", "above zero"),
        ("--forward 1,2,3", "one a stage (4), not 3"),
        ("--forward 10ms", "takes a number"),
        ("--backward -1", "backward time must be from 0"),
        ("--weight nan", "not nan"),
        ("--link-delay inf", "not inf"),
        ("--stages 1 --link-delay nan", "one stage has no links"),
        ("--stages 0", "from 1 to 256 stages"),
        ("--stages 1000000000000", "from 1 to 256 stages"),
        ("--micro-batches 0", "at least 1 micro-batch"),
        ("--micro-batches 1000000000000", "at most 65,536"),
        ("--max-in-flight 0", "at least 1"),
        ("--max-in-flight 2.5", "whole number"),
        ("--max-in-flight 3", "4 micro-batches in flight on stage 0, over the cap of 3"),
        ("--max-in-flight 8 --schedule gpipe", "over the cap of 8"),
        ("--schedule best", "see `freeride simulate --help`"),
        ("--link-gbps 10", "together"),
        ("--link-gbps 0 --message-size 1M", "above zero"),
        ("--link-gbps 1e-320 --message-size 1M", "transfer time"),
        ("--jitter 150%", "from 0 to 100%"),
        ("--jitter nan", "not a share"),
        ("--svg absent/t.svg", "cannot write absent/t.svg"),
    ],
)
def test_mistakes_get_one_clear_line(command, arguments, advice):
    exit_code, printed, complaint = command(arguments)
    assert (exit_code > 0, printed, complaint.count("\n")) == (True, "", 1)
    assert advice in complaint


def test_one_stage_has_no_bubbles(command):
    assert json.loads(command("--stages 1 --link-delay 0 --schedule adaptive --json")[1])["bubble_share"] == 0


def test_help_has_an_example(command):
    assert "Examples:" in command("--help")[1]


def test_the_simulator_needs_neither_torch_nor_a_solver():
    command = [sys.executable, "-X", "importtime", "-m", "freeride", "simulate", "--schedule", "adaptive"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    modules = {line.split()[-1] for line in lines}
    assert "freeride.schedule.planner" in modules
    assert not modules & {"torch", "scipy"}
