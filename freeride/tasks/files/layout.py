"""Works out, from the top of an edge list or ratings file, how its columns are laid out."""

import csv
import itertools
import re
from dataclasses import dataclass

SAMPLE_LINES = 40
MAX_TITLE_LINES = 8
# None is any run of white space.
DELIMITERS = ("::", "\t", ";", ",", "|", None)

NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", re.ASCII)
_NOTHING = re.compile(r"""[\s,;|"\ufeff\x1a]*\Z|\s*(#|%|//)|sep=.\s*\Z""")
_TRAILING_COMMENT = re.compile(r"\s#(\s.*)?\Z")
_ID = r"(node|vertex|user|page)?(id|idx|index|name)?"
_COLUMN_NAMES = [
    re.compile(rf"(source|src|from|start|origin|user|customer|reviewer|uid){_ID}|(node|vertex|id|user)(1|a|id1|1id)"),
    re.compile(
        rf"(target|tgt|dst|dest|destination|to|end|item|movie|film|product|book|iid){_ID}"
        r"|(node|vertex|id|user)(2|b|id2|2id)|isbn|asin"
    ),
    re.compile(r"(book)?ratings?|score|stars|value|weight|overall"),
]


@dataclass(frozen=True)
class Layout:
    delimiter: str | None
    columns: tuple[int, ...]  # the two ids, then the value if one is wanted
    skipped_lines: int


def holds_nothing(line: str) -> bool:
    return _NOTHING.match(line) is not None


def split(line: str, delimiter: str | None) -> list[str]:
    if '"' not in line:
        fields = (_TRAILING_COMMENT.sub("", line) if "#" in line else line).split(delimiter)
        return fields if delimiter is None else [field.strip() for field in fields]
    if delimiter is None:
        line, delimiter = line.replace("\t", " ").strip(), " "
    elif delimiter == "::":
        line, delimiter = line.replace("::", "\x1f"), "\x1f"
    return [field.strip() for field in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]


def detect(top: str, column_count: int) -> Layout:
    numbered = ((number, line) for number, line in enumerate(top.split("\n"), 1) if not holds_nothing(line))
    sample = list(itertools.islice(numbered, SAMPLE_LINES))
    plain = tuple(range(column_count))
    if not sample:
        return Layout(None, plain, 0)
    for position, (number, line) in enumerate(sample[:MAX_TITLE_LINES]):
        delimiter = _delimiter([line])
        if _has_numeric_ids(line, delimiter):
            break
        columns = _named_columns(split(line, delimiter), column_count)
        data = [line for _, line in sample[position + 1 :]]
        # Below other lines, "user1 user2" is only a header if those were a title.
        if columns and (position == 0 or _are_titles(sample[:position], data, delimiter, columns)):
            if data and any(len(split(row, delimiter)) < 2 for row in data[:1]):
                delimiter = _delimiter(data)
            return Layout(delimiter, columns, number)
    lines = [line for _, line in sample]
    delimiter = _delimiter(lines)
    words_on_top = not any(NUMBER.fullmatch(field) for field in split(lines[0], delimiter)[:2])
    if words_on_top and lines[1:] and _mostly_numeric(lines[1:], delimiter):
        return Layout(delimiter, plain, sample[0][0])
    return Layout(delimiter, plain, 0)


def _are_titles(above: list[tuple[int, str]], data: list[str], delimiter: str | None, columns: tuple[int, ...]) -> bool:
    if data and _mostly_numeric(data, delimiter):
        return True
    return all(len(list(filter(None, split(line, delimiter)))) < len(columns) for _, line in above)


def _has_numeric_ids(line: str, delimiter: str | None) -> bool:
    fields = split(line, delimiter)
    return len(fields) >= 2 and all(NUMBER.fullmatch(field) for field in fields[:2])


def _mostly_numeric(lines: list[str], delimiter: str | None) -> bool:
    return 2 * sum(_has_numeric_ids(line, delimiter) for line in lines) > len(lines)


def _delimiter(lines: list[str]) -> str | None:
    """The one that gives the most numeric ids; failing that, the first that splits the most lines."""

    def merit(delimiter: str | None) -> tuple[int, int]:
        numeric = sum(_has_numeric_ids(line, delimiter) for line in lines)
        return numeric, sum(len(split(line, delimiter)) >= 2 for line in lines)

    return max(DELIMITERS, key=merit)


def _named_columns(header: list[str], column_count: int) -> tuple[int, ...] | None:
    names = [re.sub(r"[\W_]", "", field.lower()) for field in header]
    found = [next((i for i, name in enumerate(names) if pattern.fullmatch(name)), None) for pattern in _COLUMN_NAMES]
    first, second, value = found
    if first is None or second is None:
        return None
    return (first, second, max(first, second) + 1 if value is None else value)[:column_count]
