from dataclasses import dataclass


@dataclass(frozen=True)
class Options:
    max_slowdown: float | None = 0.01
    reserve_bytes: int = 0  # of each GPU's memory; for cores, of the host's
    lend_unused_ns: int | None = None
    lend_silent_ns: int | None = None
    lend_memory: bool = False
    for_launches: bool = False
    use_mps: bool = False
    cluster_address: str | None = None
    metrics_address: tuple[str, int] | None = None
