"""Refuses commands that would hand their work to a daemon, where no gate, signal or memory cap reaches it."""

import itertools
import os
import re
import shlex
import shutil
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
SHELLS = frozenset({"sh", "bash", "dash", "zsh", "ksh"})
_SEPARATORS = frozenset(";&|()")
_OPTION_OR_VALUE = re.compile(r"-.*|[\d.,x-]+[smhd]?|[A-Z_0-9]+", re.DOTALL)
_ASSIGNMENT = re.compile(r"\w+=")
# A user may well give these names to a program on the PATH.
_EVERYDAY_NAMES = frozenset({"at", "batch", "screen", "ctr"})
_SYSTEM_FOLDER = re.compile(r"(/(usr|opt|snap|nix)(/.*)?)?/s?bin")


def refuse(words: list[str], search_path: str | None = None) -> None:
    """It sees through common wrappers and `sh -c`, but not into scripts. `search_path` is the task's PATH."""
    if not (words := unwrapped(words, search_path)):
        return
    program = Path(words[0]).name
    if program in _HOW and not _is_the_users_own(words[0], search_path):
        raise FreeRideError(
            f"{program} {_HOW[program]}, so it would escape the gate and the signals and could slow the training: "
            "submit the program itself, or use a container with no daemon, such as Apptainer or enroot"
        )
    for flag, script in itertools.pairwise(words):
        if program in SHELLS and re.fullmatch(r"-\w*c", flag):
            _refuse_in_script(script, search_path)


def unwrapped(words: list[str], search_path: str | None) -> list[str]:
    """The command that is left after variable assignments, and wrappers such as `env` with their options."""
    is_wrapped = False
    for position, word in enumerate(words):
        if Path(word).name in _WRAPPERS and not _is_the_users_own(word, search_path):
            is_wrapped = True
        elif not (_ASSIGNMENT.match(word) or (is_wrapped and _OPTION_OR_VALUE.fullmatch(word))):
            return words[position:]
    return []


def _is_the_users_own(word: str, search_path: str | None) -> bool:
    """Whether `word` names a program that only shares its name with a well-known one."""
    name = Path(word).name
    on_the_path = shutil.which(name, path=search_path)
    file = word if "/" in word else on_the_path
    if file is None or _SYSTEM_FOLDER.fullmatch(os.path.dirname(os.path.realpath(file))):
        return False
    is_installed = on_the_path is not None and os.path.realpath(file) == os.path.realpath(on_the_path)
    return name in _EVERYDAY_NAMES or not is_installed


def _refuse_in_script(script: str, search_path: str | None) -> None:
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
        refuse(command, search_path)
