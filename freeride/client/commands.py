"""What can be told from a command's words: a name for it, and whether an argument is a program's text."""

import itertools
import re
from pathlib import Path

from freeride.client import escapes

INTERPRETER = re.compile(r"python[\d.]*|perl|ruby|node|julia")
_LAUNCHERS = frozenset({"torchrun", "accelerate", "deepspeed", "uv", "uvx", "poetry", "pixi", "conda", "Rscript"})
_SCRIPT = re.compile(r"[^-].*\.(py|sh|bash|pl|rb|js|jl|R)")
_INLINE_CODE_FLAG = re.compile(r"-[a-zA-Z]*[ce]|--eval")


def default_name(words: list[str], search_path: str | None) -> str:
    """The script or module that an interpreter or launcher is to run, or else the program."""
    words = escapes.unwrapped(words, search_path) or words
    program = Path(words[0]).name
    if _runs_code(program) or program in _LAUNCHERS:
        for before, word in itertools.pairwise(words):
            if before == "-m":
                return word
            if _runs_code(program) and _INLINE_CODE_FLAG.fullmatch(before) and not _is_script(word):
                break
            if _is_script(word):
                return Path(word).name
    return program


def inline_code(words: list[str]) -> list[str]:
    """The arguments that a shell or an interpreter among `words` would run, as in `sh -c CODE`."""
    from_the_interpreter = itertools.dropwhile(lambda word: not _runs_code(Path(word).name), words)
    return [word for flag, word in itertools.pairwise(from_the_interpreter) if _INLINE_CODE_FLAG.fullmatch(flag)]


def _is_script(word: str) -> bool:
    return _SCRIPT.fullmatch(word) is not None and " " not in Path(word).name


def _runs_code(program: str) -> bool:
    return program in escapes.SHELLS or INTERPRETER.fullmatch(program) is not None
