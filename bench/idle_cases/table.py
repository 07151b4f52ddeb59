"""Puts a row of idle_time.py into words."""

from typing import Any

from harness import common

HEADER = ["Case", "Figures (95% interval)", "Same results"]
G = 2**30


def _share(row: dict[str, Any], name: str) -> str:
    return f"{row[name]:.2%} ({row[f'{name}_low']:.2%} to {row[f'{name}_high']:.2%})"


def _waits(row: dict[str, Any]) -> list[str]:
    late, alone = row["first_kernel_late"], row["first_kernel_alone"]
    return [
        f"harvest {row['harvest']:.1%}",
        f"slowdown {common.slowdown_cell(row)} over {row['cycles']} cycles",
        f"first kernel {late['p50_us']:.0f} µs late, p99 {late['p99_us']:.0f} µs, over {late['samples']} waits"
        f" (alone it takes {alone['p50_us']:.0f} µs, p99 {alone['p99_us']:.0f} µs)",
        f"attempts {row['attempts']}",
        f"{row['swapped_bytes'] / G:.1f} GiB swapped",
    ]


def _swap(row: dict[str, Any]) -> list[str]:
    pinned, early, driver = row["pinned"], row["before_pinning"], row["driver_checkpoint"]
    by_driver = f"{driver['out_s']:.1f} s and {driver['in_s']:.1f} s" if driver else row["driver_checkpoint_error"]
    return [
        f"{row['swapped_bytes'] / G:.1f} GiB out in {row['out_ratio']:.2f} × and back in {row['in_ratio']:.2f} ×"
        f" a pinned copy's {pinned['out_s']:.2f} s and {pinned['in_s']:.2f} s",
        f"{early['out_s']:.2f} s and {early['in_s']:.2f} s before the pinning, which takes {row['pinning_s']:.1f} s",
        f"the driver's checkpoint: {by_driver}",
    ]


def _server(row: dict[str, Any]) -> list[str]:
    return [
        f"the batch task keeps {_share(row, 'harvest_kept')} of its harvest",
        f"a request during a training is answered at most {max(row['answered_after_the_training_s']):.3f} s after it",
        f"one during a wait takes at most {max(row['answered_in_a_wait_s']):.3f} s",
        f"attempts {row['attempts']}",
    ]


def cells(row: dict[str, Any]) -> list[str]:
    match row["case"]:
        case "swap":
            figures = _swap(row)
        case "swappable":
            figures = [f"a step takes {_share(row, 'cost')} longer"]
        case "unused":
            figures = [f"speed {_share(row, 'speed')}", f"attempts {row['attempts']}"]
        case "server":
            figures = _server(row)
        case _:
            figures = _waits(row)
    same = [value for name, value in row.items() if name.endswith("_identical") and value is not None]
    return [row["case"], "; ".join(figures), str(all(same)) if same else ""]
