"""Carries `freeride launch` to the nodes that its command starts by itself, as `deepspeed --hostfile` and srun do.

The launch describes itself in one variable. A Python that finds that variable on a node where no launch has run starts
again under `freeride launch` (freeride/hooks/startup/sitecustomize.py).
"""

import base64
import json
import os
import shutil
import sys
from collections.abc import Sequence

from freeride.system import task_environment
from freeride.system.paths import Paths


def pass_on(flags: Sequence[str], paths: Paths) -> None:
    variables = {
        name: value for name, value in task_environment.inheritable(os.environ).items() if name.startswith("FREERIDE_")
    }
    # The defaults depend on variables that ssh drops, such as the Slurm job's id.
    variables |= {"FREERIDE_DIR": str(paths.home), "FREERIDE_STATE_DIR": str(paths.state)}
    described = json.dumps({"flags": flags, "variables": variables})
    # Launchers put it in a shell's command line with no quotes.
    os.environ[task_environment.LAUNCH] = base64.urlsafe_b64encode(described.encode()).decode()
    os.environ[task_environment.LAUNCHED_ON] = os.uname().nodename


def is_open_mpi(program: str) -> bool:
    """It passes on only the variables that its command names. Adding to those can clash with a site's settings."""
    return os.path.basename(program) in ("mpirun", "mpiexec") and shutil.which("ompi_info") is not None


def arguments_to_launch_again() -> list[str]:
    """Also sets the launch's variables, unless this node has its own."""
    described = json.loads(base64.urlsafe_b64decode(os.environ[task_environment.LAUNCH]))
    for name, value in described["variables"].items():
        os.environ.setdefault(name, value)
    return [*described["flags"], "--", sys.executable, *sys.orig_argv[1:]]
