"""Reads a text file in blocks of whole lines, whatever its compression, encoding and line ends."""

import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

import numpy as np

from freeride import FreeRideError


def blocks(path: Path, block_characters: int, longest_line: int) -> Iterator[tuple[int, str]]:
    """Yields each block with the number of its first line. Bytes that are not UTF-8 pass through as surrogates."""
    from xopen import xopen

    line = 1
    try:
        # A file that is opened by its descriptor has no name, so xopen goes by the content alone.
        with path.open("rb") as file, xopen(open(file.fileno(), "rb", closefd=False), "rb", threads=0) as raw:
            encoding = json.detect_encoding(raw.peek(4))  # type: ignore[attr-defined]
            text = io.TextIOWrapper(raw, encoding, "surrogateescape")
            while block := text.read(block_characters):
                block, is_cut_off = _complete_the_last_row(block, text, longest_line)
                if "\0" in block:
                    line += block.count("\n", 0, block.index("\0"))
                    raise ValueError("this is not text: unpack an archive, or save a workbook as CSV")
                first_line = line
                line += count_line_ends(block)
                if is_cut_off:
                    raise ValueError(f"longer than {longest_line:,} characters")
                yield first_line, block
    except Exception as error:  # each decompressor has errors of its own
        raise FreeRideError(f"cannot read {path}, line {line}: {error}") from error


def count_line_ends(block: str) -> int:
    """This is several times faster than str.count()."""
    data = np.frombuffer(block.encode(errors="surrogatepass"), np.uint8)
    return int(np.count_nonzero(data == ord("\n")))


def _complete_the_last_row(block: str, text: TextIO, longest_line: int) -> tuple[str, bool]:
    """Reads on to the end of a line that is outside quotes. Also returns whether that line was too long to finish."""
    last_part = text.readline(longest_line)
    block += last_part
    most_characters = len(block) + longest_line
    quotes = block.count('"') if '"' in block else 0
    while quotes % 2 and last_part and len(block) < most_characters:
        last_part = text.readline(longest_line)
        block += last_part
        quotes += last_part.count('"')
    return block, len(last_part) == longest_line and not last_part.endswith("\n")
