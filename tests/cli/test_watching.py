"""`freeride profile`, `top`, `report` and the metrics, on real agents, trainers and tasks."""

import json
import os
import pty
import select
import shutil
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from freeride.agents.temporary import private_directory, running_agent
from freeride.client import Client
from freeride.system import devices
from freeride.system.processes import Child
from tests.helpers import CORE, PROGRAMS, cli, eventually, task_status, trainer, write

pytestmark = pytest.mark.lane("sleepy")

NAME = '</script><img src=x onerror="document.title=1">[bold]\\"}\n\x1b[2J'
OUTPUT = "<script>document.title=2</script>\x1b]0;title\x07"
PROFILE = [sys.executable, "-m", "freeride", "profile", "--json", "--devices", CORE]


def scrape(port):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://127.0.0.1:{port}/metrics") as reply:
        return reply.read().decode()


def samples(text, name):
    return [each for family in text_string_to_metric_families(text) for each in family.samples if each.name == name]


def start_on_a_terminal(command):
    terminal, its_end = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "200", "LINES": "40"}

    def log_in():
        os.login_tty(its_end)
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # a shell's background job hands it down ignored

    process = subprocess.Popen(command, env=environment, preexec_fn=log_in, close_fds=True)
    os.close(its_end)
    return process, terminal


def read_until(terminal, text):
    seen, deadline_s = b"", time.monotonic() + 60
    while text.encode() not in seen:
        left_s = deadline_s - time.monotonic()
        assert left_s > 0 and select.select([terminal], [], [], left_s)[0], seen[-2000:]
        seen += os.read(terminal, 65536)
    return seen.decode(errors="replace")


@pytest.fixture(scope="module")
def watched():
    """One short training beside a task with a hostile name, as each tool saw it."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        seen = SimpleNamespace(port=free.getsockname()[1])
    with private_directory() as directory:
        with running_agent([CORE], f"--metrics-port={seen.port}") as agent, trainer(compute_s=0.005, wait_s=0.045):
            program = f"print({OUTPUT!r})\nwhile True: pass"
            Client().submit([sys.executable, "-c", program], name=NAME)
            eventually(lambda: samples(scrape(seen.port), "freeride_lent_seconds_total")[0].value > 1)
            seen.metrics, seen.top = scrape(seen.port), json.loads(cli("top", "--json").stdout)
            seen.narrow_top = cli("top", env=os.environ | {"COLUMNS": "80"}).stdout
            seen.live = json.loads(cli("report", "--json").stdout)
            top, terminal = start_on_a_terminal([sys.executable, "-m", "freeride", "top"])
            try:
                seen.screen = read_until(terminal, "last ten looks")
                os.write(terminal, b"\x03")
                read_until(terminal, "\x1b[?1049l")  # the user's screen comes back
                seen.top_exit_code = top.wait(30)
            finally:
                top.kill()
                os.close(terminal)
            process = psutil.Process(agent.process.pid)
            seen.listens_on = {each.laddr.ip for each in process.net_connections() if each.status == "LISTEN"}
            seen.libraries = Path(f"/proc/{process.pid}/maps").read_text()
        seen.page = directory / "page.html"
        seen.text = cli("report", "--html", seen.page, "--trace", directory / "trace.json").stdout
        seen.report = json.loads(cli("report", "--json").stdout)
        seen.trace = json.loads((directory / "trace.json").read_text())["traceEvents"]
        yield seen


def test_metrics_are_on_loopback_and_a_name_stays_one_label(watched):
    assert watched.listens_on == {"127.0.0.1"}
    assert all(family.name.startswith("freeride_") for family in text_string_to_metric_families(watched.metrics))
    (sample,) = samples(watched.metrics, "freeride_task_lent_seconds_total")
    assert sample.labels["name"] == NAME.replace("\n\x1b", "\ufffd\ufffd")
    assert 1 < sample.value <= samples(watched.metrics, "freeride_bubble_seconds_total")[0].value
    (used,) = samples(watched.metrics, "freeride_task_used_seconds_total")
    assert used.value == pytest.approx(sample.value, rel=0.1)
    assert "libtorch" not in watched.libraries and "cupy" not in watched.libraries


def test_a_port_in_use_gets_one_clear_line():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = cli("agents", "--devices", CORE, "--metrics-port", taken.getsockname()[1], timeout=60)
    assert (result.returncode, len(result.stderr.splitlines())) == (1, 1)
    assert "give another --metrics-port" in result.stderr


def test_top_is_live_and_shows_a_name_as_text(watched):
    (device,) = watched.top["devices"]
    assert 0.5 < device["bubble_share"] < 0.95 and 0 < device["harvest"] <= 1
    assert NAME[:40] in watched.screen and "▒▒" in watched.screen
    assert watched.top_exit_code == 0


def test_top_fits_80_columns(watched):
    assert max(map(len, watched.narrow_top.splitlines())) == 80
    assert all(word in watched.narrow_top for word in ("LENT", "USED", "SLOWDOWN", NAME[:10]))


def test_the_report_outlasts_the_agent_and_agrees_with_its_trace(watched):
    total, (task,) = watched.report["total"], watched.report["tasks"]
    assert 1 < watched.live["total"]["lent_s"] < total["lent_s"] <= total["bubble_s"] < total["trained_s"]
    assert (task["name"], task["last_output"], total["energy_j"]) == (NAME, OUTPUT, None)
    for category, key in (("bubble", "bubble_s"), ("side work", "used_s")):
        drawn_us = sum(event["dur"] for event in watched.trace if event.get("cat") == category)
        assert drawn_us / 1e6 == pytest.approx(total[key], rel=0.001)
    assert "\x1b" not in watched.text and r"\n\x1b[2J" in watched.text and r"\x1b]0;title\x07" in watched.text
    assert total["net_gain"] is None and "Cost: unknown" in watched.text  # this trainer marks no iterations
    assert "<img" not in watched.page.read_text()


def test_the_page_in_a_browser(watched):
    if not (browser_path := next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "chrome"])), None)):
        pytest.skip("no Chromium")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=browser_path).new_page()
        requests, complaints = [], []
        page.on("request", lambda request: requests.append(request.url))
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda complaint: complaints.append(complaint))
        page.goto(watched.page.as_uri())
        assert (page.title(), page.locator("img").count(), page.locator("script").count()) == ("FreeRide report", 0, 1)
        assert NAME[:-5] in page.inner_text(".legend") and OUTPUT[:33] in page.inner_text("body")
        paths = [page.locator(f".close-up path.{kind}") for kind in ("training", "bubble", "side")]
        assert all(path.bounding_box()["width"] > 100 for path in paths)
        assert len({path.evaluate("path => getComputedStyle(path).fill") for path in paths}) == 3
        views = [(paths[1].bounding_box(), page.inner_text(".axis"))]
        for slider, key in ((".zoom", "End"), (".position", "Home")):
            page.press(slider, key)
            views.append((paths[1].bounding_box(), page.inner_text(".axis")))
        assert views[1][0]["width"] > 10 * views[0][0]["width"] and views[2][0]["x"] > views[1][0]["x"]
        assert views[2][1].startswith("0.000 s")
        assert (requests, complaints) == ([watched.page.as_uri()], [])


@pytest.mark.slow
@pytest.mark.skipif(os.cpu_count() < 2, reason="each stage needs a device")
def test_profile_sorts_the_bubbles_of_each_stage():
    command = ["--devices", "cpu:0,cpu:1", "--host-memory", "1M", "--price", "2", "--"]
    result = cli("profile", "--json", *command, sys.executable, PROGRAMS / "sleeping_pipeline.py", timeout=120)
    first, second = json.loads(result.stdout)["devices"]
    assert (result.returncode, first["stage"], second["stage"], first["fits"]) == (0, 0, 1, True)
    kinds = [{kind["kind"]: kind for kind in device["kinds"] if kind["share"] > 0.05} for device in (first, second)]
    assert (kinds[0].keys(), kinds[1].keys()) == ({"turn"}, {"fill", "drain"})
    # A forward pass sleeps for 20 ms and a backward pass for 40.
    lengths_ms = [kinds[0]["turn"]["median_ms"], kinds[1]["fill"]["median_ms"], kinds[1]["drain"]["median_ms"]]
    assert lengths_ms == pytest.approx([60, 20, 40], abs=12)
    for device in (first, second):
        assert device["bubble_share"] == pytest.approx(0.5, abs=0.1)
        assert 0.9 * device["bubble_share"] < device["most_gain"] < device["bubble_share"]
        assert device["most_dollars_a_day"] == pytest.approx(48 * device["most_gain"])


PATIENT_TRAINER = f"""
    import signal, sys, time, freeride
    caught = []
    signal.signal(signal.SIGINT, lambda *_: caught.append(1))
    after = 0
    for number in range(10_000):
        with freeride.bubble({CORE!r}):
            time.sleep(0.02)
        if number == 10:
            print("training", flush=True)
        if (after := after + bool(caught)) > 15:
            sys.exit(40 + len(caught))
"""


def test_profile_reports_after_ctrl_c_which_the_command_gets_once():
    options = [*PROFILE[:4], *PROFILE[5:], "--host-memory", "900T"]
    process, terminal = start_on_a_terminal([*options, "--", sys.executable, write("train.py", PATIENT_TRAINER)])
    try:
        read_until(terminal, "training")
        os.write(terminal, b"\x03")
        screen = read_until(terminal, "Estimated")
        assert process.wait(60) == 41
    finally:
        process.terminate()
        os.close(terminal)
    assert "TASK FITS" in screen and " no\r\n" in screen and "Could be won" in screen


def test_profile_passes_a_signal_on_and_leaves_the_users_set_up_alone(paths):
    command = [*PROFILE, "--", sys.executable, write("train.py", PATIENT_TRAINER)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr.readline() == "training\n"
        children = psutil.Process(process.pid).children()
        process.terminate()
        report = json.loads(process.stdout.read())
    assert process.returncode == report["exit_code"] == 128 + signal.SIGTERM
    assert report["devices"][0]["bubbles"] >= 10
    assert len(children) == 2 and not any(child.is_running() for child in children)
    assert not paths.home.exists()


def test_profile_says_when_it_saw_no_training():
    result = subprocess.run([*PROFILE, "--", "sh", "-c", "echo hello; exit 3"], capture_output=True, text=True)
    assert (result.returncode, json.loads(result.stdout)["devices"]) == (3, [])
    assert result.stderr.startswith("hello\nfreeride: no training was seen")


@pytest.mark.gpu
@pytest.mark.lane("alone")
def test_energy_on_a_real_gpu():
    gpu = devices.visible_gpus()[0]
    write(
        "work.py",
        """
        import itertools, time, torch, freeride

        @freeride.task
        def multiply(ctx):
            with ctx.setup():
                matrix = torch.randn(2048, 2048, device=ctx.device)
            for _ in ctx.steps(itertools.count()):
                matrix @ matrix

        if __name__ == "__main__":
            matrix = torch.randn(4096, 4096, device="cuda")
            while True:
                freeride.step()
                (matrix @ matrix @ matrix).sum().item()
                with freeride.bubble():
                    time.sleep(0.03)
        """,
    )
    start_mj = devices.gpu_energy_mj(gpu)
    with running_agent([gpu]), Child(["work.py"], {"CUDA_VISIBLE_DEVICES": gpu}):
        eventually(lambda: Client().status()["devices"][0]["bubbles"] > 200, 120)
        task_id = Client().submit("work.py:multiply")
        eventually(lambda: task_status(Client(), task_id)["steps"] > 100, 120)
        time.sleep(8)
    whole_j = (devices.gpu_energy_mj(gpu) - start_mj) / 1e3
    print(cli("report").stdout)
    report = json.loads(cli("report", "--json").stdout)
    total, (task,) = report["total"], report["tasks"]
    assert 0.3 * whole_j < total["energy_j"] <= whole_j
    assert 20 < total["energy_j"] / total["trained_s"] < 1500  # watts
    assert 0 < task["extra_energy_j_per_step"] < task["energy_j_per_step"]
