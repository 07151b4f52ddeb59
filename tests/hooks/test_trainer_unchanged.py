"""The hooks leave a trainer's signals, exceptions, compiled graphs, descriptors and memory as they are."""

import json
import os
import subprocess
import sys

import pytest

from freeride.agents.temporary import running_agent
from freeride.system import devices
from tests.helpers import CORE, PROGRAMS
from tests.hooks.test_hooks import bubbles, run_trainer

pytestmark = pytest.mark.lane("untimed")


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.exhaustive) for seed in range(1, 6))])
def test_a_storm_of_signals_exceptions_and_forks_changes_nothing(agent, seed):
    command = [sys.executable, PROGRAMS / "signal_storm.py", str(seed), "6"]
    result = subprocess.run(command, env=os.environ | {"FREERIDE_DEVICE": CORE}, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    seen = json.loads(result.stdout)
    assert min(seen["raised"], seen["saved"]) > 20
    assert (seen["caught"], seen["children_ended"]) == (seen["raised"], seen["forked"]), result.stderr
    assert (seen["failure"], seen["is_left_open"], seen["still_lends"]) == (None, False, True)


@pytest.mark.slow
def test_torch_compile_builds_the_graphs_that_it_builds_with_no_hooks(client):
    variables = [{"FREERIDE_DEVICE": device, "GLOO_SOCKET_IFNAME": "lo"} for device in (CORE, "cpu:9999")]
    ranks = [
        subprocess.Popen(
            [sys.executable, PROGRAMS / "compiled_job.py", str(rank)], env=os.environ | own, stdout=subprocess.PIPE
        )
        for rank, own in enumerate(variables)
    ]
    for seen in [json.loads(rank.communicate()[0]) for rank in ranks]:
        assert (seen["reason"], seen["hooked"]) == (None, seen["alone"])
        assert len(seen["alone"]["largest"]["graphs"]) == 1
    assert bubbles(client) > 0


def test_with_few_descriptors_free_the_trainer_keeps_them_all(client):
    result = run_trainer("""
        import resource
        for free in [*range(1, 16), 200]:
            if os.fork() == 0:
                resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) - 1 + free,) * 2)
                with freeride.bubble(CORE):
                    time.sleep(0.01)
                [os.dup(0) for _ in range(min(free, 100))]
                os._exit(0)
            print(os.wait()[1])
    """)
    assert (set(result.stdout.split()), bubbles(client)) == ({"0"}, 1)
    assert "too few file descriptors" in result.stderr


def test_a_step_once_an_epoch_takes_no_memory_for_each_wait(client):
    result = run_trainer("""
        import tracemalloc
        freeride.step()
        tracemalloc.start()
        for _ in range(20_000):
            with freeride.bubble(CORE):
                pass
        print(tracemalloc.get_traced_memory()[1])
    """)
    assert int(result.stdout) < 4 * 2**20


def test_a_stream_that_is_being_captured_is_left_alone(client):
    """CUDA ends a capture whose stream is queried. The next test does this on a GPU."""
    result = run_trainer("""
        from unittest import mock
        from freeride.hooks import gpu
        from freeride.hooks.lender import lender_for
        torch = sys.modules["torch"] = mock.MagicMock()
        torch.cuda.is_current_stream_capturing.return_value = True
        gpu._enter = lambda _: None
        with freeride.bubble(CORE):
            lender_for(CORE).follow(0)
        for _ in range(3):
            freeride.step()
        print(torch.cuda.current_stream().mock_calls.count(mock.call.query()), torch.cuda.Event.call_count)
        print(lender_for(CORE).timeline().page.fields.iteration_count)
    """)
    assert result.stdout.split() == ["0", "0", "2"]


@pytest.mark.gpu
def test_a_whole_iteration_is_captured_with_its_marks_and_waits():
    gpu = devices.visible_gpus()[0]
    with running_agent([gpu]):
        result = run_trainer("""
            import torch
            from freeride.hooks.lender import lender_for
            from freeride.hooks.setting import default_device
            count, graph = torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph()
            def iteration():
                freeride.step()
                with freeride.bubble():
                    count.add_(1)
            iteration()
            lender_for(default_device()).follow(0)
            with torch.cuda.graph(graph):
                iteration()
            graph.replay()
            print(count.item(), lender_for(default_device()).failure)
        """)
    assert result.stdout == "2.0 None\n"


def test_a_batch_is_not_lost_when_a_handler_raises_as_its_bubble_closes(client):
    result = run_trainer("""
        import signal, torch
        from freeride.hooks.lender import Lender
        class Slow(torch.utils.data.Dataset):
            def __len__(self):
                return 3
            def __getitem__(self, index):
                time.sleep(0.05)
                return index
        def interrupt(*_):
            raise TimeoutError
        def end_once_interrupted(*arguments, end=Lender.end):
            Lender.end = end
            signal.raise_signal(signal.SIGUSR1)
        os.environ["FREERIDE_DEVICE"] = CORE
        freeride.attach()
        batches = iter(torch.utils.data.DataLoader(Slow(), num_workers=1, timeout=5))
        signal.signal(signal.SIGUSR1, interrupt)
        Lender.end = end_once_interrupted
        try:
            next(batches)
        except TimeoutError:
            print([batch.item() for batch in batches])
    """)
    assert result.stdout == "[0, 1, 2]\n", result.stderr


def test_a_trainer_does_not_end_while_a_thread_of_ours_releases_its_cache(client):
    """A thread that comes back from torch while the interpreter shuts down aborts the process."""
    result = run_trainer("""
        import threading
        from freeride.hooks import gpu
        from freeride.hooks.lender import lender_for
        has_begun = threading.Event()
        def release_cache(index):
            has_begun.set()
            time.sleep(0.5)
            os.write(1, b"released")
        with freeride.bubble(CORE):
            page = lender_for(CORE).timeline().page
            gpu.torch_index_of, gpu.cached_bytes, gpu.release_cache = lambda _: 0, lambda _: 1, release_cache
            while page.open_bubble() is None:
                time.sleep(0.01)
            page.fields.watches_cache, page.fields.cache_wanted_epoch = 1, page.epoch
            has_begun.wait()
    """)
    assert result.stdout == "released"
