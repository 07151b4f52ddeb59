"""Works out a table's delimiter, header and columns from its top. What the top leaves unclear is refused."""

import contextlib
import itertools
import re
from dataclasses import dataclass

from freeride.tasks.files import columns, syntax
from freeride.tasks.files.syntax import Row

SAMPLE_ROWS = 200
MAX_TITLE_LINES = 8
DELIMITERS = ("::", "\t", ";", ",", "|", " ")  # of two that fit equally well, the earlier is taken
_HEADER_OF_AN_UNNAMED_DATA_FRAME = ["", "0", "1"]


@dataclass(frozen=True)
class Layout:
    delimiter: str
    lines_above: int  # the lines of the file that come before its data
    header: Row  # empty if there is none
    width: int  # the cells in a row
    columns: list[int]  # of the two ids, and perhaps of the rating
    has_numeric_ids: bool


def detect(first_line: int, top: str, count: int, chosen: list[str]) -> Layout:
    """Finds `count` columns in `top`, which starts at `first_line` of its file. `chosen` has the words of --columns."""
    samples = {delimiter: _sample(first_line, top, delimiter) for delimiter in DELIMITERS}
    delimiter = max(DELIMITERS, key=lambda each: _fit(list(samples[each].values())))
    lines, rows = list(samples[delimiter]), list(samples[delimiter].values())

    rows_above, header = _find_header(rows, count, chosen)
    data = rows[rows_above:]
    width = min((len(row) for row in data if len(row) >= count), default=count)
    if rows_above:
        lines_above = lines[rows_above - 1]
    elif lines and lines[0] > first_line:  # a comment or an empty line comes right before the data
        lines_above = lines[0] - 1
        comment = re.findall(r"[^\s#%,;|]+", top.split("\n")[lines_above - first_line])
        if len(comment) == width and columns.are_named_in(comment, chosen):
            header = comment
        elif _ids_recur(comment, data):
            lines_above -= 1  # it may be a row that starts with a hashtag, which is for the parser to refuse
    else:
        lines_above = first_line - 1
    if len(header) == width - 1 and _starts_with_row_numbers(data):
        width -= 1  # R leaves their column out of the header, and the parser now refuses the rows as too long

    taken = columns.choose(header, data, count, chosen)
    if taken is None:
        advice = f"pass --columns with {count} numbers from 1, or names out of {header[:20]}"
        raise ValueError(f"line {lines_above or 1}: it is not clear which columns to take: {advice}")
    return Layout(delimiter, lines_above, header, width, taken, syntax.are_mostly_numbers(data, *taken[:2]))


def _sample(first_line: int, top: str, delimiter: str) -> dict[int, Row]:
    """Returns the first rows as this delimiter splits them, by their line numbers."""
    rows = syntax.rows(first_line, *syntax.as_csv(top, delimiter), strict=False)
    sample = {}
    with contextlib.suppress(ValueError):  # under a wrong delimiter, quotes need not match
        for line, row in itertools.islice(rows, SAMPLE_ROWS):
            sample[line] = row
    return sample


def _fit(rows: list[Row]) -> tuple[bool, bool, int, int]:
    """Scores the delimiter that gave these rows. The weightiest sign comes first."""
    lower_half = rows[len(rows) // 2 :]  # the upper half may have titles
    split_count = sum(len(row) > 1 for row in lower_half)
    splits_most_rows = split_count > len(lower_half) / 2
    gives_a_header = any(columns.are_named_in(row, []) for row in rows[:MAX_TITLE_LINES])
    numeric_count = sum(syntax.has_numbers(row, 0, 1) for row in rows)
    return splits_most_rows, gives_a_header, numeric_count, split_count


def _find_header(rows: list[Row], count: int, chosen: list[str]) -> tuple[int, Row]:
    """Returns the number of rows above the data, and the header if there is one."""
    titles = list(itertools.takewhile(lambda row: _may_be_a_title(row, count), rows))
    for position, row in enumerate(rows[:MAX_TITLE_LINES]):
        if row[:3] == _HEADER_OF_AN_UNNAMED_DATA_FRAME:
            return position + 1, row
        # A usual name can also be an id: further down in the file, or numbered as in "user1 user2".
        may_be_data = position > len(titles) or "1" in "".join(row)
        if columns.are_named_in(row, chosen) and not (may_be_data and _ids_recur(row, rows)):
            return position + 1, row
        if syntax.has_numbers(row, 0, 1):
            break

    if len(titles) == len(rows):
        return 0, []
    first, *below = rows[len(titles) :]
    if _has_words_above_numbers(first, below) and not _ids_recur(first, below):
        return len(titles) + 1, first
    if syntax.has_numbers(first, 0, 1):
        return len(titles), []
    return 0, []  # above ids that are names, a title cannot be told from a row that lacks a cell


def _may_be_a_title(row: Row, count: int) -> bool:
    filled = [cell for cell in row if cell]
    return row[0] != "" and len(filled) < count and syntax.are_words(row)


def _has_words_above_numbers(first: Row, below: list[Row]) -> bool:
    words = [column for column, cell in enumerate(first) if cell and syntax.are_words([cell])]
    numeric = [column for column in words if syntax.are_mostly_numbers(below, column)]
    numbers_below_words = len(numeric) * len(below)
    return syntax.are_words(first[:2]) and numbers_below_words > 1


def _ids_recur(row: Row, rows: list[Row]) -> bool:
    """Whether one of the row's first two cells is in another row too. Ids recur, and a header's names do not."""
    other_cells = {cell for other in rows if other != row for cell in other}
    return any(cell and cell in other_cells for cell in row[:2])


def _starts_with_row_numbers(rows: list[Row]) -> bool:
    return all(row[0] in (str(index), str(index + 1)) for index, row in enumerate(rows))
