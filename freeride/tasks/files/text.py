"""Opens text whatever its compression, byte-order mark and line ends."""

import bz2
import codecs
import contextlib
import gzip
import io
import lzma
import types
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from freeride import FreeRideError

_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh91AY": bz2.open,
    b"\xfd7zXZ": lzma.open,
}


def line_error(path: Path, line_number: int, cause: str) -> FreeRideError:
    return FreeRideError(f"{path}, line {line_number}: {cause}")


@contextlib.contextmanager
def open_bytes(path: Path) -> Iterator[Any]:
    try:
        with path.open("rb") as file:
            start = file.peek(8)
            decompress = next((opener for magic, opener in _DECOMPRESSORS.items() if start.startswith(magic)), None)
            yield decompress(file) if decompress else file
    except (OSError, EOFError, zlib.error, lzma.LZMAError, UnicodeError) as error:
        raise FreeRideError(f"cannot read {path}: {error}") from error


@contextlib.contextmanager
def open_forward(path: Path) -> Iterator[Any]:
    """Past any byte-order mark, and with only `read`: SciPy's parser seeks on whatever allows it, even once closed."""
    with open_bytes(path) as file:
        file.read(3 * file.peek(3).startswith(codecs.BOM_UTF8))
        yield types.SimpleNamespace(read=file.read)


def blocks(path: Path, block_characters: int, longest_line: int) -> Iterator[tuple[int, str]]:
    """Runs of whole lines, each with the number of its first. Bytes that are not UTF-8 pass through as surrogates."""
    with open_bytes(path) as raw:
        wide = raw.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        text = io.TextIOWrapper(raw, "utf-16" if wide else "utf-8-sig", "surrogateescape")
        line_number = 1
        while block := text.read(block_characters):
            block += (rest := text.readline(longest_line))
            if "\0" in block:
                raise line_error(path, line_number + block.count("\n", 0, block.index("\0")), "this is not text")
            if len(rest) == longest_line and not rest.endswith("\n"):
                raise line_error(path, line_number + block.count("\n"), f"longer than {longest_line:,} characters")
            yield line_number, block
            line_number += block.count("\n")
