"""The checks on what is submitted."""

import glob
import itertools
import os
import re
import time
import warnings
from pathlib import Path

from freeride.client import commands, escapes
from freeride.errors import FreeRideError
from freeride.store.records import MAX_NAME_LENGTH, Request
from freeride.store.watches import PLACEHOLDER, Watch
from freeride.system import task_environment
from freeride.units import parse_duration_s

MAX_KEY_LENGTH = 1000
MAX_PRIORITY = 10**9
MAX_RETRIES = 1000
MAX_AFTER = 1000
MAX_SHARDS = 1000
MAX_PATTERN_LENGTH = 1000
DEFAULT_SETTLE = "10s"
MAX_SETTLE_NS = 86_400 * 10**9
MAX_COMMAND_BYTES = 4 * 2**20
# Linux's limit on one argument or variable, with the NUL that ends it.
MAX_STRING_BYTES = 32 * os.sysconf("SC_PAGE_SIZE")
# For the variables and arguments that are added when the task starts.
_RESERVED_BYTES = 2**15
_POINTER_BYTES = 8

# Descriptors 1 and 2 are the task's log. It has none of the submitter's others.
_DESCRIPTOR = re.compile(r"([^=\s]*=)?(/dev/stdin|/(dev|proc/self)/fd/(0|[3-9]|\d\d+))")
_PLAIN_FLAGS = re.compile(r"-[uBOEIsSPeilwx]+")  # these take no value, and name no program
SAVE_IT = "save it to a file, and give that file's name"


def check_command(words: list[str], environment: dict[str, str]) -> None:
    if not words:
        raise FreeRideError("nothing to submit: name a task, or give a command after --")
    for key, value in environment.items():
        if not key or "=" in key or not isinstance(value, str) or "\0" in key + value:
            raise FreeRideError(f"cannot set the variable {key!r}: give a plain name and a string")
    if any("\0" in word for word in words):
        raise FreeRideError("an argument holds a NUL character, which no program can be given")
    _check_sizes([*words, *(f"{name}={value}" for name, value in environment.items())])
    if task_environment.STEP_LIMIT in environment:
        parse_duration_s(environment[task_environment.STEP_LIMIT])


def _check_sizes(strings: list[str]) -> None:
    try:
        sizes_bytes = [len(os.fsencode(string)) + 1 for string in strings]
    except UnicodeEncodeError as error:
        character = error.object[error.start]
        raise FreeRideError(f"an argument or variable holds {character!r}, which no program can be given") from None
    if max(sizes_bytes) > MAX_STRING_BYTES:
        raise FreeRideError(
            f"an argument or variable exceeds the system's limit of {MAX_STRING_BYTES // 1024} KiB: "
            "pass large inputs as files"
        )
    most_bytes = min(MAX_COMMAND_BYTES, os.sysconf("SC_ARG_MAX") - _RESERVED_BYTES)
    if sum(sizes_bytes) + _POINTER_BYTES * len(strings) > most_bytes:
        raise FreeRideError(
            f"the arguments and environment exceed {most_bytes // 1024:,} KiB: pass large inputs as files"
        )


def refuse_descriptors(strings: list[str]) -> None:
    """A shell gives such a name for `<(...)`."""
    for string in strings:
        if match := _DESCRIPTOR.fullmatch(string):
            raise FreeRideError(f"{match[2]} is open only in the submitter, and the task runs later: {SAVE_IT}")


def refuse_a_program_from_stdin(words: list[str], search_path: str | None) -> None:
    """A task's standard input is empty, so the interpreter would run nothing and exit with 0."""
    if not (words := escapes.unwrapped(words, search_path)):
        return
    name = Path(words[0]).name
    if name not in escapes.SHELLS and not commands.INTERPRETER.fullmatch(name):
        return
    for word in words[1:]:
        if word == "-" or (word == "-s" and name in escapes.SHELLS):
            break
        if not _PLAIN_FLAGS.fullmatch(word):
            return
    raise FreeRideError(f"{name} would read its program from standard input, and a task has none: {SAVE_IT}")


def present_umask() -> int:
    """os.umask() tells it only by changing it, for every thread."""
    return int(Path("/proc/self/status").read_bytes().partition(b"\nUmask:")[2].split()[0], 8)


def differences(first: Request, second: Request, *, is_named: bool) -> list[str]:
    """In a user's words, what the second asks for that the first did not."""
    names = {
        "command": "words",
        "directory": "cwd",
        "name": "name",
        "device": "device",
        "priority": "priority",
        "gate": "gate",
        "memory caps": "memory_bytes",
        "earlier tasks": "after",
        "retries": "retries",
        "time limit": "time_limit_ns",
    }
    if not is_named:  # the default depends on the version
        del names["name"]
    found = [name for name, field in names.items() if getattr(first, field) != getattr(second, field)]
    return ["command"] if "command" in found else found


def check_options(request: Request, key: str | None, shards: int) -> None:
    if not (type(shards) is int and 1 <= shards <= MAX_SHARDS):
        raise FreeRideError(f"the shards must be a whole number from 1 to {MAX_SHARDS:,}")
    if not isinstance(request.name, str) or len(request.name) > MAX_NAME_LENGTH:
        raise FreeRideError(f"the name is too long: use at most {MAX_NAME_LENGTH} characters")
    if type(request.priority) is not int or abs(request.priority) > MAX_PRIORITY:
        raise FreeRideError(f"the priority must be a whole number within ±{MAX_PRIORITY:,}")
    if request.retries is not None and not (type(request.retries) is int and 0 <= request.retries <= MAX_RETRIES):
        raise FreeRideError(f"the retries must be a whole number from 0 to {MAX_RETRIES:,}")
    if request.time_limit_ns == 0:
        raise FreeRideError("the time limit must be above zero")
    if len(request.after) > MAX_AFTER:
        raise FreeRideError(f"a task can run after at most {MAX_AFTER:,} others, each shard counted")
    if key is not None and not (isinstance(key, str) and 0 < len(key) <= MAX_KEY_LENGTH):
        raise FreeRideError(f"the key must be a string of 1 to {MAX_KEY_LENGTH:,} characters")


def watch_for(
    request: Request, each: str | os.PathLike[str] | None, settle: str | float | None, latest: bool, shards: int
) -> Watch | None:
    if each is None:
        if settle is not None or latest:
            raise FreeRideError("--settle and --latest go with --each GLOB")
        return None
    if shards != 1:
        raise FreeRideError("--each makes a task for each path, and these cannot be sharded: leave out --shards")
    if not any(PLACEHOLDER in word for word in request.words[1:]):
        raise FreeRideError(
            "--each needs {} in an argument, and its pattern in quotes: --each 'ckpt/step-*' -- python eval.py {}"
        )
    code = [] if request.iterative else commands.inline_code(request.words)
    watch = Watch(
        request,
        pattern=_checked_pattern(os.path.expanduser(each)),
        settle_ns=int(parse_duration_s(DEFAULT_SETTLE if settle is None else settle) * 1e9),
        latest=bool(latest),
        path_is_in_code=any(PLACEHOLDER in word and word != PLACEHOLDER for word in code),
        submitted_ns=time.time_ns(),
    )
    if watch.settle_ns > MAX_SETTLE_NS:
        raise FreeRideError("--settle can be at most 1d")
    if not glob.has_magic(watch.pattern):
        warnings.warn(f"{watch.pattern} matches one path only: did the shell expand it? Quote it", stacklevel=3)
    return watch


def _checked_pattern(pattern: str) -> str:
    if not 0 < len(pattern) <= MAX_PATTERN_LENGTH or "\0" in pattern:
        raise FreeRideError(f"--each takes a pattern of 1 to {MAX_PATTERN_LENGTH:,} characters, such as 'ckpt/step-*'")
    _check_sizes([pattern])
    names = Path(pattern).parts
    from_the_first_wildcard = list(itertools.dropwhile(lambda name: not glob.has_magic(name), names))
    if Path(pattern).name in ("", "..", "**") or ".." in from_the_first_wildcard:
        raise FreeRideError(f"{pattern} does not name the paths themselves: give a pattern such as 'ckpt/step-*'")
    return pattern
