"""Refuses a file that could be parsed, but probably does not mean what it says.

Most checks build a mask, which has a boolean for each of the two ids in each row, and name the first id that it marks.
"""

import re
import statistics
import sys
import unicodedata

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from freeride.tasks.files import checks, syntax
from freeride.tasks.files.pairs import Pairs

Mask = NDArray[np.bool_]

_ADVICE = "remove it, or pass --names to take every id as it is written"
_HEADING = r"[A-Za-z]\D*[12]?"  # such as "person" or "protein2"


def check_counts(pairs: Pairs, *, is_a_graph: bool) -> None:
    """Compares the rows with the limits, and with what a graph format's header states."""
    row_count, stated_count, sizes = len(pairs.codes), pairs.format.row_count or 0, pairs.format.sizes
    if max(row_count, stated_count) > checks.MAX_ROWS or (sizes and max(sizes) > checks.MAX_MATRIX_SIDE):
        raise ValueError(f"line 1: the limits are {checks.MAX_ROWS:,} rows and a side of {checks.MAX_MATRIX_SIDE:,}")
    # SNAP, which states no sizes, may count an edge once and list it in both directions.
    if row_count < stated_count or (sizes and row_count > stated_count):
        cause = f"the header states {stated_count:,} rows, and the file has {row_count:,}"
        raise ValueError(f"line {pairs.format.header_lines}: {cause}")
    if row_count == 0 and not (sizes and is_a_graph):
        raise ValueError(f"line {pairs.layout.lines_above + 1}: no data rows: each needs two ids, and for sgd a rating")
    if sizes:
        is_outside = (pairs.codes < 1) | (pairs.codes > sizes)
        _refuse(pairs, is_outside, f"is outside the header's {sizes[0]:,} by {sizes[1]:,}")


def check_that_it_is_a_graph(pairs: Pairs) -> None:
    sizes = pairs.format.sizes
    if sizes and sizes[0] != sizes[1] and not pairs.format.is_bipartite:
        advice = "if rows and columns are the same vertices, pass --columns 1,2"
        raise ValueError(f"line {pairs.format.header_lines}: not square: {advice}")
    if pairs.format.header_lines:
        return
    (vertex_count, edge_count), edges = pairs.codes[0], pairs.codes[1:]
    if len(edges) > 2 and edge_count == len(edges) and vertex_count >= edges.max():
        advice = "remove the line, or pass --columns 1,2 if it is an edge"
        raise ValueError(f"line {pairs.line_of(0)}: {vertex_count} may count the vertices: {advice}")


def check_names(pairs: Pairs) -> None:
    """Looks for names that are not meant as ids."""
    _refuse(pairs, _matching(pairs, syntax.SPREADSHEET_ERROR), f"is a spreadsheet's error: {_ADVICE}")
    _refuse_strays_among_numbers(pairs)
    if pairs.layout.header:
        _refuse_a_repeated_header(pairs)
    elif len(pairs.layout.columns) == 2:  # above ratings, a header was plain to see
        _refuse_a_first_row_that_may_be_a_header(pairs)
    _warn_of_names_that_look_alike(pairs.names)


def _refuse_strays_among_numbers(pairs: Pairs) -> None:
    is_word = (pairs.codes < 0) & ~_matching(pairs, syntax.NUMBER)
    if not is_word.any():
        if (pairs.codes >= 0).any():
            _refuse(pairs, _matching(pairs, ".*[.eE].*"), f"stands among whole-number ids: {_ADVICE}")
        return
    row_count = len(pairs.codes)
    rows_with_words = np.count_nonzero(is_word[:, 0] | is_word[:, 1])
    if row_count > 2 and rows_with_words <= max(1, row_count // 100):
        _refuse(pairs, is_word, f"stands among numeric ids: {_ADVICE}")
    # A placeholder such as NA is a mistake however often it occurs, unless its column has other words too.
    is_placeholder = _matching(pairs, syntax.PLACEHOLDER)
    if is_placeholder.any():
        column_has_other_words = (is_word & ~is_placeholder).any(axis=0)
        _refuse(pairs, is_placeholder & ~column_has_other_words, f"stands among numeric ids: {_ADVICE}")


def _refuse_a_repeated_header(pairs: Pairs) -> None:
    """That is what comes of joining several files."""
    header = set(pairs.layout.header)
    is_heading = np.isin(pairs.codes, [-1 - place for place, name in enumerate(pairs.names) if name in header])
    row_has_two = is_heading[:, :1] & is_heading[:, 1:]
    _refuse(pairs, is_heading & row_has_two, f"repeats the header: {_ADVICE}")


def _refuse_a_first_row_that_may_be_a_header(pairs: Pairs) -> None:
    """It may be one if it has two words that occur nowhere else, in a file where other ids recur."""
    first_row = pairs.codes[0]
    are_headings = all(code < 0 and re.fullmatch(_HEADING, pairs.names[-1 - code], re.ASCII) for code in first_row)
    other_ids_recur = len(pairs.names) < pairs.codes.size
    if are_headings and other_ids_recur and np.isin(pairs.codes, first_row).sum() == 2:
        advice = "give the names to --columns, or pass --names"
        raise ValueError(f"line {pairs.line_of(0)}: {pairs.names[-1 - first_row[0]][:60]!r} may be a header: {advice}")


def _warn_of_names_that_look_alike(names: list[str]) -> None:
    """They differ only in case, in a final full stop, or in the form of a character such as the space."""
    joined = "\0".join(names) + "\0"  # one long text is converted much faster than many short ones
    plain = unicodedata.normalize("NFKC", joined).casefold().replace(".\0", "\0")
    if plain == joined:
        return
    plain_names = plain.split("\0")[:-1]
    if len(set(plain_names)) < len(names):
        shared = statistics.mode(plain_names)
        alike = [name[:60] for name, plain_name in zip(names, plain_names, strict=True) if plain_name == shared]
        print(f"warning: {alike[0]!r} and {alike[1]!r} look alike, and are taken as two ids", file=sys.stderr)


def _matching(pairs: Pairs, pattern: str) -> Mask:
    """Marks the ids that are names of this form."""
    places = np.flatnonzero(pc.match_substring_regex(pairs.names_in_arrow, f"^(?:{pattern})$"))
    return np.isin(pairs.codes, -1 - places)


def _refuse(pairs: Pairs, is_wrong: Mask, cause: str) -> None:
    """Names the first id that the mask marks, if it marks any."""
    if is_wrong.any():
        row, column = divmod(int(is_wrong.argmax()), 2)
        code = int(pairs.codes[row, column])
        shown = code if code >= 0 else pairs.names[-1 - code][:60]
        raise ValueError(f"line {pairs.line_of(row)}: {shown!r} {cause}")
