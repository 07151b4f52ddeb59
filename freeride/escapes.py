"""Refuses commands that would hand their work to a daemon, where no gate, signal or memory cap reaches it."""

import re
import shlex
from pathlib import Path

from freeride.errors import FreeRideError

_ESCAPES = {
    "hands its work to a daemon": "docker docker-compose nerdctl ctr crictl kubectl lxc incus systemd-run systemctl "
    "machinectl tmux screen at batch",
    "runs its work outside the task's processes": "podman srun sbatch salloc qsub bsub ssh",
    "runs its work as another user": "sudo su doas pkexec runuser",
}
_HOW = {name: how for how, names in _ESCAPES.items() for name in names.split()}
_WRAPPERS = frozenset({"env", "nice", "nohup", "setsid", "stdbuf", "taskset", "numactl", "ionice", "chrt", "xargs"})
_WRAPPERS |= {"time", "timeout", "exec", "command", "then", "do", "else"}
_SHELLS = frozenset({"sh", "bash", "dash", "zsh", "ksh"})
_SEPARATORS = frozenset(";&|()")
_OPTION_OR_VALUE = re.compile(r"-.*|\w+=.*|[\d.,x-]+[smhd]?|[A-Z_0-9]+", re.DOTALL)


def refuse(words: list[str]) -> None:
    """It sees through common wrappers and `sh -c`, but not into scripts."""
    for position, word in enumerate(words):
        program = Path(word).name
        if _OPTION_OR_VALUE.fullmatch(word) or program in _WRAPPERS:
            continue
        if program in _HOW:
            raise FreeRideError(
                f"{program} {_HOW[program]}, so it would escape the gate and the signals and could slow the training: "
                "submit the program itself, or use a container with no daemon, such as Apptainer or enroot"
            )
        for flag, script in zip(words[position:], words[position + 1 :], strict=False):
            if program in _SHELLS and re.fullmatch(r"-\w*c", flag):
                _refuse_in_script(script)
        return


def _refuse_in_script(script: str) -> None:
    lexer = shlex.shlex(script.replace("\n", " ; "), posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    commands: list[list[str]] = [[]]
    try:
        for token in lexer:
            if token and set(token) <= _SEPARATORS:
                commands.append([])
            else:
                commands[-1].append(token)
    except ValueError:
        pass  # the shell will complain
    for command in commands:
        refuse(command)
