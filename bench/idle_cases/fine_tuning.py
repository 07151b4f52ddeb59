"""The side task, which knows nothing of FreeRide: python fine_tuning.py BYTES.

It is the fine-tuning program of pipelines.py, deepened and then filled up to hold BYTES on the GPU. It runs for ever,
and prints each step's exact loss and end, and now and then a checksum of its weights.
"""

import os
import sys
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

G = 2**30
FILLER_PIECE_BYTES = G // 4
CHECKSUM_EVERY = 20


def print_steps(losses: Iterable[float], checksum: Callable[[], int]) -> None:
    for number, loss in enumerate(losses, 1):
        weights = f" {checksum():08x}" if number % CHECKSUM_EVERY == 0 else ""
        os.write(1, f"step {number} {time.monotonic_ns()} {loss.hex()}{weights}\n".encode())


def main(size_bytes: int) -> None:
    sys.path.append(str(Path(__file__).resolve().parent.parent))
    from pipeline_cases import side_programs

    sys.path.pop()  # or transformers would take kernels.py there for a package that it can use
    torch = side_programs._torch()
    model = side_programs._llama(max(4, size_bytes // (3 * G)), 2048, 8192, 32000)
    tokens = torch.randint(32000, (4, 2048), device="cuda")
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    filler: list[Any] = []

    def checksum() -> int:
        if any(piece.min() != number or piece.max() != number for number, piece in enumerate(filler, 1)):
            sys.exit("its GPU memory has changed")
        sums = torch.stack([weight.detach().view(torch.int32).sum() for weight in model.parameters()])
        return zlib.crc32(sums.cpu().numpy().tobytes())

    def fill_up() -> None:
        """Each stream has its own cache, so on a new one the filler takes no block that the next step needs."""
        pieces = (size_bytes - torch.cuda.memory_reserved()) // FILLER_PIECE_BYTES
        with torch.cuda.stream(torch.cuda.Stream()):
            for number in range(1, pieces + 1):
                filler.append(torch.full((FILLER_PIECE_BYTES // 4,), number, dtype=torch.int32, device="cuda"))
        torch.cuda.synchronize()

    def losses() -> Iterator[float]:
        for number, loss in enumerate(side_programs._train(optimizer, lambda: model(tokens, labels=tokens).loss)):
            yield loss.item()
            if number == 2:  # by now it has all that it needs to train
                fill_up()

    print_steps(losses(), checksum)


if __name__ == "__main__":
    main(int(sys.argv[1]))
