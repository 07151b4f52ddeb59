"""The demo, the benchmarks and the wheel, as a user runs them. Their figures are for bench/, not for assertions."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from freeride.system.processes import Child
from tests.helpers import ROOT, eventually, is_gone, write

WITH_A_SMALL_MODEL_AND_THE_FEWEST_PAIRS = """
import dataclasses, runpy, sys
from freeride.demo import show
show.COMPARE_S["cpu"] = 1
show._plan = lambda backend, usual=show._plan: dataclasses.replace(usual(backend), depth=1)
runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "python_arguments",
    [["-c", WITH_A_SMALL_MODEL_AND_THE_FEWEST_PAIRS], pytest.param([], marks=pytest.mark.exhaustive)],
    ids=["short", "whole"],
)
def test_a_wheel_runs_the_demo_outside_the_checkout(tmp_path, python_arguments):
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT]  # by way of the sdist
    subprocess.run(build, check=True, capture_output=True)
    (wheel,) = tmp_path.glob("freeride_gpu-*-py3-none-linux_*.whl")
    site = tmp_path / "a site"
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", site, wheel], check=True)
    environment = os.environ | {"PYTHONPATH": str(site)}
    where = subprocess.check_output(
        [sys.executable, "-c", "import freeride; print(freeride.__file__)"], env=environment
    )
    assert where.decode().startswith(str(site))

    Path("star.csv").write_text("from,to\n" + "".join(f"leaf{number},hub\n" for number in range(50)))
    command = [sys.executable, *python_arguments, site / "bin/freeride"]
    demo = [*command, "demo", "--backend", "cpu", "--graph", "star.csv", "--json"]
    report = json.loads(subprocess.check_output(demo, env=environment))
    assert report["losses_identical"] is True
    assert report["timed_iterations"] >= 12
    assert report["slowdown_low"] < report["slowdown_high"]  # real blocks never take just the same time
    assert min(report["side_steps"], report["harvest"], report["inside_bubbles"]) > 0
    assert 0 < report["bubble_share"] < 1
    assert next(iter(report["top_ranks"])) == "hub"


@pytest.mark.exhaustive
@pytest.mark.parametrize("end_signal", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_demo_leaves_nothing_behind(end_signal):
    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, "-m", "freeride", "demo", "--backend", "cpu"]
        shared_before = set(os.listdir("/dev/shm"))
        with subprocess.Popen(command, env=os.environ | {"TMPDIR": scratch}, stderr=subprocess.PIPE, text=True) as demo:
            next(line for line in demo.stderr if "side steps" in line)
            pids = [child.pid for child in psutil.Process(demo.pid).children(recursive=True)]
            demo.send_signal(end_signal)
            assert "Traceback" not in demo.stderr.read()
        assert len(pids) >= 8
        eventually(lambda: all(map(is_gone, pids)))
        assert set(os.listdir("/dev/shm")) <= shared_before
        if end_signal == signal.SIGINT:
            assert demo.returncode == 130
            assert not list(Path(scratch).glob("freeride*"))


@pytest.mark.parametrize("place", ["plain_code", "a_string", "a_finalizer", "an_extension"])
def test_an_interrupt_ends_the_demo_with_130_wherever_it_lands(place):
    """The imports of the ranking stage pass through all these places. A second Ctrl-C comes during the clean-up."""
    source = """
        import contextlib, signal, time
        from freeride.cli import main
        from freeride.demo import show

        def plain_code(): signal.raise_signal(signal.SIGINT)
        def a_string(): exec("plain_code()")
        def a_finalizer(): type("Garbage", (), {"__del__": lambda _: plain_code()})()
        def an_extension():
            try: plain_code()
            except BaseException as error: raise ImportError from error

        @contextlib.contextmanager
        def agent(devices):
            try:
                PLACE()
                time.sleep(60)
                print("went on")
                yield
            finally:
                plain_code()
                print("cleaned up")

        show.running_agent = agent
        main(["demo", "--backend", "cpu"])
    """
    write("interrupted.py", source.replace("PLACE", place))
    result = subprocess.run([sys.executable, "-m", "interrupted"], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (130, "cleaned up\n")


def test_children_can_be_interrupted_even_from_a_background_job():
    before = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        with Child(["-c", "import time; print('ready'); time.sleep(1000)"], end_signal=signal.SIGINT) as child:
            eventually(child.output)
    finally:
        signal.signal(signal.SIGINT, before)
    assert child.process.returncode == -signal.SIGINT


@pytest.mark.exhaustive
def test_latency_benchmark_reports_every_figure():
    report = json.loads(
        subprocess.check_output([sys.executable, ROOT / "bench/latency.py", "--samples", "8", "--json"])
    )
    always_sampled = {"hook": 8, "raw_publish": 8, "raw_zmq": 8, "raw_futex": 8, "pause_imperative": 4}
    assert {name: report[name]["samples"] for name in always_sampled} == always_sampled
    assert 0 < report["resume_iterative"]["samples"] <= 8
    assert 0 < report["resume_imperative"]["samples"] <= 4
    p50 = {name: report[name]["p50_us"] for name in [*always_sampled, "resume_iterative", "resume_imperative"]}
    assert min(p50.values()) > 0  # a far end that was never reached leaves a time from before the start
    raw_hops_us = p50["raw_zmq"] + p50["raw_futex"]
    assert report["hook_ratio"] == pytest.approx(p50["hook"] / p50["raw_publish"], abs=0.01)
    assert report["resume_ratio"] == pytest.approx(p50["resume_iterative"] / raw_hops_us, abs=0.01)


@pytest.mark.lane("untimed")
def test_the_kernels_benchmark_does_not_hide_the_package_of_that_name(tmp_path):
    """transformers imports that package where it is installed."""
    write("kernels.py", "print('the package')")
    as_a_command = f"import sys; sys.path[0] = {str(ROOT / 'bench')!r}; import harness, kernels"
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    assert subprocess.check_output([sys.executable, "-c", as_a_command], env=environment) == b"the package\n"


@pytest.mark.exhaustive
def test_harvest_benchmark_reports_its_baselines():
    command = [sys.executable, ROOT / "bench/harvest.py", "--pairs=2", "--iterations=1", "--baseline-pairs=2", "--json"]
    rows = json.loads(subprocess.check_output(command, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}))["rows"]
    assert [row["control"] for row in rows] == ["freeride", "sigstop", "none"]
    assert all(row["losses_identical"] and row["side_steps"] > 0 for row in rows)
