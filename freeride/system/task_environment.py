"""The variables that pass between a submitter, the agent and a task."""

import os
import re
from collections.abc import Mapping

from freeride.system import binaries

PAGE = "FREERIDE_PAGE"
OWNER = "FREERIDE_OWNER"
TASK_DIR = "FREERIDE_TASK_DIR"
ATTEMPT = "FREERIDE_ATTEMPT"
SHARD = "FREERIDE_SHARD"  # INDEX/COUNT
SHARDS_DIR = "FREERIDE_SHARDS_DIR"  # the folder that a task's shards share
BACKEND = "FREERIDE_BACKEND"
GATED = "FREERIDE_GATED"
ERROR_FILE = "FREERIDE_ERROR_FILE"
CHECKPOINT_DIR = "FREERIDE_CHECKPOINT_DIR"
OVERRUNS = "FREERIDE_OVERRUNS"
SHARING = "FREERIDE_SHARING"
SWAPS = "FREERIDE_SWAPS"
RUN = "FREERIDE_RUN"
GUARD = "FREERIDE_GUARD"  # a launched trainer's: the directory in which its guard finds the pages
SILENCE = "FREERIDE_GUARD_SILENCE"  # 1 has its guard watch for silence
# A launched command's. DeepSpeed hands every variable whose name begins with PYTHON to its other nodes.
LAUNCH = "PYTHON_FREERIDE_LAUNCH"
LAUNCHED_ON = "FREERIDE_LAUNCHED_ON"
STEP_LIMIT = "FREERIDE_STEP_LIMIT"  # the user's

# With these, a task submitted from inside a training job would try to join that job's process group.
_LAUNCHER = re.compile(
    r"(LOCAL_|GROUP_|ROLE_|CROSS_|NODE_)?(RANK|WORLD_SIZE)|(LOCAL|CROSS)_SIZE|ROLE_NAME|MASTER_(ADDR|PORT)"
    r"|(TORCHELASTIC|OMPI|PMI|PMIX|MV2_COMM_WORLD)_.*|SLURM_(PROCID|LOCALID|NODEID|NTASKS.*|NPROCS)|FREERIDE_DEVICE"
)
_OURS = {PAGE, OWNER, TASK_DIR, ATTEMPT, BACKEND, GATED, ERROR_FILE, CHECKPOINT_DIR}
_OURS |= {OVERRUNS, SHARING, SWAPS, RUN, SHARD, SHARDS_DIR, GUARD, SILENCE, LAUNCH, LAUNCHED_ON}


def inheritable(environment: Mapping[str, str]) -> dict[str, str]:
    kept = {name: value for name, value in environment.items() if name not in _OURS and not _LAUNCHER.fullmatch(name)}
    if any(map(_is_our_library, libraries := preloaded(kept))):  # the submitter is a task, or a launched trainer
        kept["LD_PRELOAD"] = ":".join(path for path in libraries if not _is_our_library(path))
    return kept


def preloaded(environment: Mapping[str, str]) -> list[str]:
    return environment.get("LD_PRELOAD", "").replace(":", " ").split()


def _is_our_library(path: str) -> bool:
    return os.path.realpath(path) in (os.path.realpath(binaries.GATE_LIBRARY), os.path.realpath(binaries.GUARD_LIBRARY))
