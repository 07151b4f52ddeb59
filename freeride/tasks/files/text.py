"""Reads a text file in blocks of whole lines, whatever its compression, encoding and line ends."""

import io
import json
from collections.abc import Iterator
from pathlib import Path

from freeride import FreeRideError


def blocks(path: Path, block_characters: int, longest_line: int) -> Iterator[tuple[int, str]]:
    """Each block comes with the number of its first line. Bytes that are not UTF-8 pass through as surrogates."""
    from xopen import xopen

    line = 1
    try:
        # A file that is opened by its descriptor has no name, so xopen goes by the content alone.
        with path.open("rb") as file, xopen(open(file.fileno(), "rb", closefd=False), "rb", threads=0) as raw:
            text = io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)), "surrogateescape")  # type: ignore[attr-defined]
            while block := text.read(block_characters):
                block += (rest := text.readline(longest_line))
                quotes, most_characters = block.count('"'), len(block) + longest_line
                while quotes % 2 and len(block) < most_characters and (rest := text.readline(longest_line)):
                    block += rest  # a quoted cell may span lines
                    quotes += rest.count('"')
                if "\0" in block:
                    line += block.count("\n", 0, block.index("\0"))
                    raise ValueError("this is not text: unpack an archive, or save a workbook as CSV")
                first_line, line = line, line + block.count("\n")
                if len(rest) == longest_line and not rest.endswith("\n"):
                    raise ValueError(f"longer than {longest_line:,} characters")
                yield first_line, block
    except Exception as error:  # each decompressor has errors of its own
        raise FreeRideError(f"cannot read {path}, line {line}: {error}") from error
