"""GPU programs that know nothing of FreeRide: python side_programs.py NAME.

Each runs for ever, and prints a line with an exact result after every step. They repeat bit for bit. The language
models have the named model's widths and fewer layers, so that all the programs fit on one GPU together.
"""

import itertools
import multiprocessing
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

Steps = Iterator[Any]
PROGRAMS: dict[str, Callable[[], Steps]] = {}
WORKERS = {"threads": 3, "processes": 2}


def program(function: Callable[[], Steps]) -> Callable[[], Steps]:
    PROGRAMS[function.__name__.replace("_", "-")] = function
    return function


def _torch() -> Any:
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    import torch

    torch.manual_seed(0)
    torch._C._set_deterministic_algorithms(True)
    torch._C._set_deterministic_fill_uninitialized_memory(False)
    return torch


def _train(optimizer: Any, losses: Callable[[], Any]) -> Steps:
    while True:
        optimizer.zero_grad()
        loss = losses()
        loss.backward()
        optimizer.step()
        yield loss


def _resnet(next_images: Callable[[], Any]) -> Steps:
    import torch
    import torchvision

    model, labels = torchvision.models.resnet50().cuda(), torch.randint(1000, (96,), device="cuda")
    optimizer = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9)
    return _train(optimizer, lambda: torch.nn.functional.cross_entropy(model(next_images()), labels))


@program
def resnet50() -> Steps:
    """It alone prints each loss a step late, and so never lets the GPU run dry. The others wait for theirs."""
    torch = _torch()
    images = torch.randn(96, 3, 224, 224, device="cuda")
    copies = (
        (loss.detach().to("cpu", non_blocking=True), torch.cuda.current_stream().record_event())
        for loss in _resnet(lambda: images)
    )
    for (loss, copied), _ in itertools.pairwise(copies):
        copied.synchronize()
        yield loss


@program
def prefetcher() -> Steps:
    """ResNet50, whose next batch is copied and normalised on a second stream."""
    torch = _torch()
    on_host, stream = torch.randint(256, (96, 3, 224, 224), dtype=torch.uint8).pin_memory(), torch.cuda.Stream()

    def batches() -> Steps:
        ready = None
        while True:
            torch.cuda.current_stream().wait_stream(stream)
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                upcoming = on_host.cuda(non_blocking=True).float().sub_(127).div_(64)
            if ready is not None:
                ready.record_stream(torch.cuda.current_stream())
                yield ready
            ready = upcoming

    return _resnet(batches().__next__)


def _llama(layers: int, width: int, inner: int, vocabulary: int) -> Any:
    import torch
    import transformers

    shape = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers, "vocab_size": vocabulary}
    config = transformers.LlamaConfig(**shape, num_attention_heads=32, num_key_value_heads=8, use_cache=False)
    with torch.device("cuda"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


@program
def fine_tuning() -> Steps:
    """Llama-3.2-1B's widths, 4 × 2,048 tokens, fused AdamW."""
    torch = _torch()
    model, tokens = _llama(4, 2048, 8192, 32000), torch.randint(32000, (4, 2048), device="cuda")
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    return _train(optimizer, lambda: model(tokens, labels=tokens).loss)


@program
def scoring() -> Steps:
    """Llama-3-8B's widths and vocabulary, 8 × 2,048 tokens. Its last product is one kernel of about 25 ms."""
    torch = _torch()
    model = _llama(3, 4096, 14336, 128256)
    with torch.inference_mode():
        while True:
            tokens = torch.randint(128256, (8, 2048), device="cuda")
            yield model(tokens).logits.gather(2, tokens[..., None]).float().mean()


def _mlp(layers: int, width: int) -> Any:
    from torch import nn

    blocks = ((nn.LayerNorm(width), nn.Linear(width, width), nn.GELU()) for _ in range(layers))
    return nn.Sequential(*itertools.chain(*blocks))


@program
def graph_decoding() -> Steps:
    """A captured graph of small kernels, replayed for each of 32 tokens."""
    torch = _torch()
    torch.set_grad_enabled(False)
    model, state = _mlp(32, 4096).cuda().bfloat16(), torch.randn(16, 4096, device="cuda").bfloat16()
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            model(state)
    with torch.cuda.graph(graph, stream=stream):
        state.add_(model(state)).mul_(0.9)
    while True:
        for _ in range(32):
            graph.replay()
        yield state.float().sum()


@program
def long_kernel() -> Steps:
    """CuPy: one kernel of about 9 ms a step."""
    import cupy

    source = """extern "C" __global__ void iterate(float *values) {
        float x = values[blockIdx.x * blockDim.x + threadIdx.x];
        for (int i = 0; i < 2000000; i++) x = x * 0.9999999f + 0.001f;
        values[blockIdx.x * blockDim.x + threadIdx.x] = x;
    }"""
    kernel, values = cupy.RawKernel(source, "iterate"), cupy.zeros(132 * 1024, "float32")
    while True:
        kernel((132,), (1024,), (values,))
        yield values[0]


@program
def jax_training() -> Steps:
    """A jitted step of 24 layers, which XLA runs as a CUDA graph and updates."""
    os.environ.update(XLA_PYTHON_CLIENT_PREALLOCATE="false", XLA_FLAGS="--xla_gpu_deterministic_ops=true")
    import jax
    import jax.numpy as jnp

    keys = jax.random.split(jax.random.key(0), 25)
    weights = [jax.random.normal(key, (2048, 2048)) / 45 for key in keys[1:]]
    inputs = jax.random.normal(keys[0], (4096, 2048))

    def loss_of(weights: list[Any], state: Any) -> Any:
        for weight in weights:
            state = state + jnp.tanh(state @ weight) / 8
        return jnp.mean(state**2)

    @jax.jit
    def step(weights: list[Any], inputs: Any) -> Any:
        loss, gradients = jax.value_and_grad(loss_of)(weights, inputs)
        return [weight - 0.01 * gradient for weight, gradient in zip(weights, gradients, strict=True)], loss

    while True:
        for _ in range(5):
            weights, loss = step(weights, inputs)
        yield loss


@program
def forked_streams() -> Steps:
    """30 times: one product on a second stream beside three on the first, then a join."""
    torch = _torch()
    matrix, stream = torch.randn(4096, 4096, device="cuda").bfloat16() / 64, torch.cuda.Stream()
    state, beside = matrix.clone(), torch.empty_like(matrix)
    while True:
        for _ in range(30):
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                torch.mm(matrix, state, out=beside)
            product = state @ matrix @ matrix @ matrix
            torch.cuda.current_stream().wait_stream(stream)
            state = (product + beside).tanh_()
        yield state.float().sum()


def _mlp_training(rows: int, compile_model: Callable[[Any], Any] = lambda model: model, seed: int = 0) -> Steps:
    import torch

    torch.backends.cuda.matmul.allow_tf32 = True
    device, width = ("cuda", 2048) if torch.cuda.is_available() else ("cpu", 64)
    model, draws = _mlp(4, width).to(device), torch.Generator(device).manual_seed(seed)
    with torch.no_grad():  # threads share torch's own generator
        for parameter in (each for layer in model[1::3] for each in layer.parameters()):
            parameter.normal_(0, width**-0.5, generator=draws)
    inputs = torch.randn(rows * width // 2048, width, device=device, generator=draws)
    forward, optimizer = compile_model(model), torch.optim.SGD(model.parameters(), 0.01)
    for step, loss in enumerate(_train(optimizer, lambda: forward(inputs).square().mean()), 1):
        if step % 16 == 0:
            yield loss


@program
def compiled() -> Steps:
    return _mlp_training(8192, _torch().compile)


@program
def compiled_graphs() -> Steps:
    torch = _torch()
    return _mlp_training(8192, lambda model: torch.compile(model, mode="reduce-overhead"))


@program
def triton_kernel() -> Steps:
    global tl
    torch = _torch()
    import triton
    import triton.language as tl

    @triton.jit
    def normalise(rows, width: tl.constexpr):
        places = rows + tl.program_id(0) * width + tl.arange(0, width)
        row = tl.sin(tl.load(places) * 3)
        tl.store(places, row / tl.sqrt(tl.sum(row * row) / width))

    rows = torch.randn(32768, 4096, device="cuda")
    while True:
        for _ in range(100):
            normalise[(len(rows),)](rows, width=rows.shape[1])
        yield rows[0].sum()


def _worker(number: int) -> None:
    torch = _torch()
    with torch.cuda.stream(torch.cuda.Stream() if torch.cuda.is_available() else None):
        _print_steps(_mlp_training(8192, seed=number), f"{number}.")


def _in_workers(start: Callable[..., Any], count: int) -> Steps:
    workers = [start(target=_worker, args=(number,), daemon=True) for number in range(count)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    return iter(())


@program
def threads() -> Steps:
    """Each trains a model on a stream of its own."""
    _torch()
    return _in_workers(threading.Thread, WORKERS["threads"])


@program
def processes() -> Steps:
    """Each has a CUDA context of its own."""
    return _in_workers(multiprocessing.get_context("spawn").Process, WORKERS["processes"])


def _print_steps(results: Steps, prefix: str = "") -> None:
    for number, result in enumerate(results, 1):
        os.write(1, f"step {prefix}{number} {float(result.item()).hex()}\n".encode())


if __name__ == "__main__":
    _print_steps(PROGRAMS[sys.argv[1]]())
