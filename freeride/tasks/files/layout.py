"""Works out a table's delimiter, header and columns from its top. What the top leaves unclear is refused."""

import contextlib
import csv
import io
import itertools
import re
from collections.abc import Iterator

SAMPLE_ROWS = 200
MAX_TITLE_LINES = 8
DELIMITERS = ("::", "\t", ";", ",", "|", " ")
NUMBER = r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?"
NO_ID = r"(?i:n/?a|nan|null|none|-?inf(inity)?|\\N|[-?]|(grand )?total|sum)"
SPREADSHEET_ERROR = r"#N/?[A-Z]|#[^\sa-z#]{3,10}[!?]|\d\.\d{1,5}E\+[1-9]\d"  # #N/A, #REF!, or a long id rounded
_NO_COMMENT = rf'({SPREADSHEET_ERROR})([\t,;|]| +\d)|#[,;]\w|[^"\n]*"([\t,;|].*)?$'  # or a heading, or a cell's end
_COMMENT_LINE = re.compile(rf"\n[ \t]*(?=#|%|//|\x1a|sep=.$)(?!{_NO_COMMENT}).*", re.M)
_TRAILING_COMMENT = re.compile(r'#(?<=[ \t]#)([ \t][^"\n]*)?$', re.M)
_ID = "(node|vertex|user|page)?(id|idx|index|name)?"
_ID_NAMES = [  # a graph prefers the earlier pairs, and ratings the later
    (f"(source|src){_ID}", f"(target|tgt|dst|dest|destination){_ID}"),
    (f"(from|start|origin){_ID}", f"(to|end|destination){_ID}"),
    ("(node|vertex|id|user)(1|a|id1|1id)", "(node|vertex|id|user)(2|b|id2|2id)"),
    (f"(user|customer|reviewer|uid){_ID}", f"(item|movie|film|product|book|iid){_ID}|isbn|asin"),
]
_UNUSED_NAMES = r"|unnamed\d+|\w*(timestamp|datetime)|(unix\w*)?time|date|year|ts|since|created\w*"
_EXTRAS = r"\w*(weight|score|count|type|label|sign|distance|length|cost|amount|similarity|comment|note|remark|text)s?|w"


def as_csv(block: str, delimiter: str) -> tuple[str, str]:
    """The same lines with no comments, and with a delimiter of one character, which is returned too."""
    if any(mark in block for mark in "#%/\x1a="):
        block = _TRAILING_COMMENT.sub("", _COMMENT_LINE.sub("\n", f"\n{block}")[1:])
    if delimiter == " ":
        block = block.replace("\t", " ")
        while "  " in block:
            block = block.replace("  ", " ")
        block = block.replace(" \n", "\n").replace("\n ", "\n").strip(" ")
    return (block.replace("::", "\x1f"), "\x1f") if delimiter == "::" else (block, delimiter)


def rows(first_line: int, block: str, delimiter: str, *, strict: bool) -> Iterator[tuple[int, list[str]]]:
    """The rows of CSV that are not empty, each with the number of its line."""
    reader = csv.reader(io.StringIO(block), delimiter=delimiter, skipinitialspace=True, strict=strict)
    line = first_line
    try:
        for cells in reader:
            if any(cells := [cell.strip() for cell in cells]):
                yield line, cells
            line = first_line + reader.line_num
    except csv.Error as error:
        raise ValueError(f"line {line}: a quote is out of place ({error})") from None


class Layout:
    def __init__(self, first_line: int, top: str, count: int, chosen: list[str]) -> None:
        """Finds `count` columns: two ids, and perhaps a rating. `chosen` has the user's names or numbers for them."""
        samples: dict[str, dict[int, list[str]]] = {delimiter: {} for delimiter in DELIMITERS}
        for delimiter, sample in samples.items():
            with contextlib.suppress(ValueError):  # under a wrong delimiter, quotes need not match
                sample.update(itertools.islice(rows(first_line, *as_csv(top, delimiter), strict=False), SAMPLE_ROWS))
        self.delimiter = max(DELIMITERS, key=lambda each: _merit(list(samples[each].values())))
        lines, table = list(samples[self.delimiter]), list(samples[self.delimiter].values())
        position, header = _find_header(table, count, chosen)
        table = table[position:]
        self.lines_above = lines[position - 1] if position else min(lines, default=first_line) - 1
        self.width = min((len(cells) for cells in table if len(cells) >= count), default=count)
        if not position and self.lines_above >= first_line:
            comment = re.findall(r"[^\s#%,;|]+", top.split("\n")[self.lines_above - first_line])
            header = comment if len(comment) == self.width and _has_names(comment, chosen) else []
            self.lines_above -= not header and _recurs(comment, table)  # it may be a row that starts with a hashtag
        if len(header) == self.width - 1 and all(cells[0] in (str(n), str(n + 1)) for n, cells in enumerate(table)):
            self.width -= 1  # R numbers its rows in a column that the header leaves out, so they are too long
        wanted = [int(word) - 1 if word.isdecimal() else _find(header, _plain(word)) for word in chosen]
        wanted = wanted or (_named_columns(header, table, count) if header and table else list(range(count)))
        self.header, self.columns = header, [index for index in dict.fromkeys(wanted) if index is not None]
        if len(self.columns) < count:
            advice = f"pass --columns with {count} numbers from 1, or names out of {header[:20]}"
            raise ValueError(f"line {self.lines_above or 1}: it is not clear which columns to take: {advice}")
        self.has_numeric_ids = _is_numeric(table, *self.columns[:2])


def _merit(table: list[list[str]]) -> tuple[bool, bool, int, int]:
    below_titles = table[len(table) // 2 :]
    split_count = sum(len(cells) > 1 for cells in below_titles)
    has_header = any(_has_names(cells, []) for cells in table[:MAX_TITLE_LINES])
    return 2 * split_count > len(below_titles), has_header, sum(_is_numeric([row], 0, 1) for row in table), split_count


def _find_header(table: list[list[str]], count: int, chosen: list[str]) -> tuple[int, list[str]]:
    """Returns the number of rows above the data, and the header if there is one."""
    titles = [*(bool(row[0]) and sum(map(bool, row)) < count and _are_words(row) for row in table), False].index(False)
    for position, cells in enumerate(table[:MAX_TITLE_LINES]):
        may_be_data = position > titles or "1" in "".join(cells)  # as in "user1 user2"
        if cells[:3] == ["", "0", "1"] or (_has_names(cells, chosen) and not (may_be_data and _recurs(cells, table))):
            return position + 1, cells
        if _is_numeric([cells], 0, 1):
            break
    top, *below = table[titles:] or [[]]
    headed = [index for index, name in enumerate(top) if name and _are_words([name]) and _is_numeric(below, index)]
    if len(headed) * len(below) > 1 and _are_words(top[:2]) and not _recurs(top, below):
        return titles + 1, top
    return titles if _is_numeric([top], 0, 1) else 0, []


def _named_columns(header: list[str], table: list[list[str]], count: int) -> list[int | None]:
    """Known names take their places. The other places are filled only if just as many columns are left for them."""
    rating = _find(header, "(book)?ratings?|stars|overall", "score|value|weight")
    known = [*_known_ids(header, count), rating][:count]
    left = [index for index, name in enumerate(header) if not re.fullmatch(_UNUSED_NAMES, _plain(name))]
    left = [index for index in left if index not in [*known, rating] and any(index < len(cells) for cells in table)]
    if left and known == [left[0] - 1, None, left[0] + 1]:  # between the user and the rating, only an id has a rival
        left = [index for index in left if index == left[0] or _plain(header[index]).endswith("id")]
    if None not in known[:2]:
        left = [index for index in left if _is_numeric(table, index)]
    elif None not in known[2:] and len(left) > known.count(None):
        left = [index for index in left if not re.fullmatch(_EXTRAS, _plain(header[index]))]
    return [left.pop(0) if index is None else index for index in known] if len(left) == known.count(None) else known


def _known_ids(header: list[str], count: int) -> list[int | None]:
    found = [[_find(header, name) for name in pair] for pair in (_ID_NAMES if count == 2 else _ID_NAMES[::-1])]
    singles = found[:-1] if count == 2 else found  # by itself, "user" does not say which end of an edge it is
    mixed = [next((index for index in side if index is not None), None) for side in zip(*singles, strict=True)]
    return next((pair for pair in found if None not in pair), mixed)


def _has_names(cells: list[str], chosen: list[str]) -> bool:
    return None not in ([_find(cells, _plain(word)) for word in chosen if not word.isdecimal()] or _known_ids(cells, 3))


def _find(header: list[str], *patterns: str) -> int | None:
    return next((at for each in patterns for at, name in enumerate(header) if re.fullmatch(each, _plain(name))), None)


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def _recurs(cells: list[str], table: list[list[str]]) -> bool:
    return any(cell in other for cell in filter(None, cells[:2]) for other in table if other != cells)


def _are_words(cells: list[str]) -> bool:
    return not any(re.fullmatch(f"{NUMBER}|{NO_ID}|{SPREADSHEET_ERROR}", cell) for cell in cells)


def _is_numeric(table: list[list[str]], *columns: int) -> bool:
    """In most rows, with a decimal point or comma."""
    cells = [[row[index].replace(",", ".") for index in columns] for row in table if len(row) > max(columns)]
    return 2 * sum(all(re.fullmatch(NUMBER, cell) for cell in row) for row in cells) > len(table)
