"""Throws faults at the agent, its tasks and a real DeepSpeed pipeline on two cores, at seeded random moments.

After each, the losses must be identical, no process left over or stopped, and no task or item lost. It runs in a mount
namespace of its own, where it can fill small file systems. Where it cannot have one, those two faults are left out.

Example: python bench/soak.py --faults 200
"""

import argparse
import contextlib
import os
import random
import shutil
import subprocess
import sys
import time
from pathlib import Path

from fault_cases.arena import Arena, Violation
from fault_cases.faults import FAULTS, NEED_MOUNTS
from harness import common

from freeride.agents.temporary import private_directory
from freeride.errors import FreeRideError

UNSHARE = ["unshare", "--user", "--map-root-user", "--mount"]


def _mount_tmpfs(where: Path | str, size: str) -> list[str]:
    return ["mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", str(where)]


def _parse_options() -> argparse.Namespace:
    parser = common.parser(__doc__)
    parser.add_argument("--faults", type=int, choices=range(1, 10**6), metavar="N", default=200)
    parser.add_argument("--only", nargs="+", choices=FAULTS, default=list(FAULTS))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--in-own-namespace", action="store_true", help=argparse.SUPPRESS)
    return parser.parse_args()


def _in_shuffled_rounds(kinds: list[str], count: int, draws: random.Random) -> list[str]:
    names: list[str] = []
    while kinds and len(names) < count:
        names += draws.sample(kinds, len(kinds))
    return names[:count]


def main() -> None:
    options = _parse_options()
    if len(os.sched_getaffinity(0)) < 2:
        raise FreeRideError("this needs two cores, one for each stage")
    if not options.in_own_namespace and shutil.which("unshare"):
        trial = subprocess.run([*UNSHARE, *_mount_tmpfs("/dev/shm", "1m")], capture_output=True)
        if trial.returncode == 0:
            os.execvp("unshare", [*UNSHARE, sys.executable, *sys.argv, "--in-own-namespace"])
    kinds = [name for name in options.only if options.in_own_namespace or name not in NEED_MOUNTS]
    rows = []
    with private_directory() as directory, contextlib.ExitStack() as mounts:
        disk = directory / "disk"
        disk.mkdir()
        os.environ["FREERIDE_STATE_DIR"] = str(disk / "state")
        if options.in_own_namespace:
            subprocess.run(_mount_tmpfs(disk, "256m"), check=True)
            mounts.callback(subprocess.run, ["umount", "--lazy", disk], check=True)
            subprocess.run(_mount_tmpfs("/dev/shm", "8m"), check=True)
        with Arena(disk, options.seed) as arena:
            for name in _in_shuffled_rounds(kinds, options.faults, arena.random):
                start_s, complaint = time.monotonic(), None
                try:
                    arena.suffer(FAULTS[name])
                except (Violation, FreeRideError, TimeoutError) as error:
                    complaint = str(error)
                rows.append({"fault": name, "complaint": complaint})
                common.say(f"{len(rows)}. {name}: {complaint or 'no harm'} ({time.monotonic() - start_s:.1f} s)")
            blocks = arena.training.blocks
    failed = [row for row in rows if row["complaint"]]
    left_out = sorted(set(options.only) - set(kinds))
    if options.json:
        common.print_json({"rows": rows, "left_out": left_out, "blocks_compared": blocks})
    else:
        print(f"{len(rows)} faults of {len(kinds)} kinds, {len(failed)} with harm; {blocks} blocks of losses compared")
        print(f"Left out: {left_out}\n{common.hardware()}")
    sys.exit(1 if failed else 0)


if __name__ == "__main__":
    common.run(main)
