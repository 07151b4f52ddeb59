"""A loop shaped like an RL trainer's, which knows nothing of FreeRide: python loop.py torch|jax PORT PEAK CACHED.

It waits on a socket for each order, trains, and answers with its losses and times. At a learning rate of 0 the weights
stay as they are, so a run can warm up for any length of time and still repeat another bit for bit.
"""

import json
import os
import socket
import sys
import time
from typing import Any, Protocol

G = 2**30
LAYERS, WIDTH, ROWS = 8, 4096, 16384


class Trainer(Protocol):
    def run_one_kernel(self) -> None: ...

    def train(self, steps: int, rate: float) -> list[float]: ...


class Torch:
    """With a `peak_bytes`, it holds that much while it trains, and `cached_bytes` of it are unused in between."""

    def __init__(self, peak_bytes: int, cached_bytes: int) -> None:
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
        import torch

        self._torch = torch
        torch.manual_seed(0)
        options = {"device": "cuda", "dtype": torch.bfloat16}
        self._weights = [(torch.randn(WIDTH, WIDTH, **options) / WIDTH**0.5).requires_grad_() for _ in range(LAYERS)]
        self._inputs = torch.randn(ROWS, WIDTH, **options)
        self._counter = torch.zeros(1, device="cuda")
        self._optimizer = torch.optim.SGD(self._weights, 0.0)
        self._scratch_gib = 0
        self.train(2, 0)
        own_cached_bytes = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
        self._scratch_gib = max(0, round((cached_bytes - own_cached_bytes) / G))
        self._kept = self._take(max(0, peak_bytes - self._scratch_gib * G - torch.cuda.memory_reserved()))

    def _take(self, size_bytes: int) -> Any:
        return self._torch.ones(size_bytes, dtype=self._torch.uint8, device="cuda")

    def run_one_kernel(self) -> None:
        self._counter.add_(1)
        self._torch.cuda.synchronize()

    def train(self, steps: int, rate: float) -> list[float]:
        self._optimizer.param_groups[0]["lr"] = rate
        scratch = [self._take(G) for _ in range(self._scratch_gib)]
        losses = [self._step() for _ in range(steps)]
        del scratch
        return self._torch.stack(losses).tolist()

    def _step(self) -> Any:
        state = self._inputs
        for weight in self._weights:
            state = state + (state @ weight).tanh() / 8
        loss = state.float().square().mean()
        loss.backward()
        self._optimizer.step()
        self._optimizer.zero_grad()
        return loss.detach()


class Jax:
    def __init__(self) -> None:
        os.environ.update(XLA_PYTHON_CLIENT_PREALLOCATE="false", XLA_FLAGS="--xla_gpu_deterministic_ops=true")
        import jax
        import jax.numpy as jnp

        def loss_of(weights: list[Any], state: Any) -> Any:
            for weight in weights:
                state = state + jnp.tanh(state @ weight) / 8
            return jnp.mean(state.astype("float32") ** 2)

        def step(weights: list[Any], inputs: Any, rate: float) -> Any:
            loss, gradients = jax.value_and_grad(loss_of)(weights, inputs)
            return [weight - rate * gradient for weight, gradient in zip(weights, gradients, strict=True)], loss

        keys = jax.random.split(jax.random.key(0), LAYERS + 1)
        self._weights = [jax.random.normal(key, (WIDTH, WIDTH), "bfloat16") / WIDTH**0.5 for key in keys[1:]]
        self._inputs = jax.random.normal(keys[0], (ROWS, WIDTH), "bfloat16")
        self._counter = jnp.zeros(1)
        self._step, self._count = jax.jit(step, donate_argnums=0), jax.jit(lambda counter: counter + 1)
        self._fetch = jax.device_get

    def run_one_kernel(self) -> None:
        self._counter = self._count(self._counter).block_until_ready()

    def train(self, steps: int, rate: float) -> list[float]:
        losses = []
        for _ in range(steps):
            self._weights, loss = self._step(self._weights, self._inputs, float(rate))
            losses.append(loss)
        return [float(loss) for loss in self._fetch(losses)]


def serve(trainer: Trainer, port: int) -> None:
    with socket.create_connection(("127.0.0.1", port)) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for line in connection.makefile():
            trainer.run_one_kernel()
            first_kernel_ns = time.monotonic_ns()
            losses = [loss.hex() for loss in trainer.train(**json.loads(line))]
            answer = {"first_kernel_ns": first_kernel_ns, "trained_ns": time.monotonic_ns(), "losses": losses}
            connection.sendall(json.dumps(answer).encode() + b"\n")


if __name__ == "__main__":
    framework, port, *sizes = sys.argv[1:]
    serve(Torch(*map(int, sizes)) if framework == "torch" else Jax(), int(port))
