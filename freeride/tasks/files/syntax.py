"""What the lines and cells of a table can be: comments, numbers, missing values and a spreadsheet's errors."""

import csv
import io
import re
from collections.abc import Iterator

Row = list[str]

NUMBER = r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?"
# What stands where a value is missing, or at the start of a row of totals.
PLACEHOLDER = r"(?i:n/?a|nan|null|none|-?inf(inity)?|\\N|[-?]|(grand )?total|sum)"
SPREADSHEET_ERROR = (
    r"#N/?[A-Z]"  # such as #N/A
    r"|#[^\sa-z#]{3,10}[!?]"  # such as #REF! and #NAME?, in any language
    r"|\d\.\d{1,5}E\+[1-9]\d"  # a long id that was rounded
)
_ONLY_LOOKS_LIKE_A_COMMENT = (
    rf"({SPREADSHEET_ERROR})([\t,;|]| +\d)"  # a row that starts with an error
    r"|#[,;]\w"  # a header whose first column is called #
    r'|[^"\n]*"([\t,;|].*)?$'  # the last line of a quoted cell
)
_COMMENT_START = r"#|%|//|\x1a|sep=.$"  # the last two are DOS's end of file, and Excel's note of the delimiter
_COMMENT_CHARACTERS = "#%/\x1a="  # a block with none of these has no comment
_COMMENT_LINE = re.compile(rf"\n[ \t]*(?={_COMMENT_START})(?!{_ONLY_LOOKS_LIKE_A_COMMENT}).*", re.MULTILINE)
_TRAILING_COMMENT = re.compile(r'#(?<=[ \t]#)([ \t][^"\n]*)?$', re.MULTILINE)
_UNIT_SEPARATOR = "\x1f"


def as_csv(block: str, delimiter: str) -> tuple[str, str]:
    """Returns the same lines with no comments and with a delimiter of one character, and that character."""
    if any(character in block for character in _COMMENT_CHARACTERS):
        block = _COMMENT_LINE.sub("\n", f"\n{block}")[1:]
        block = _TRAILING_COMMENT.sub("", block)
    if delimiter == "::":
        return block.replace("::", _UNIT_SEPARATOR), _UNIT_SEPARATOR
    if delimiter == " ":
        return block.replace("\t", " "), delimiter
    return block, delimiter


def without_padding(block: str) -> str:
    """Leaves one space between the cells of a row, and none at its ends."""
    while "  " in block:
        block = block.replace("  ", " ")
    return block.replace(" \n", "\n").replace("\n ", "\n").strip(" ")


def rows(first_line: int, block: str, delimiter: str, *, strict: bool) -> Iterator[tuple[int, Row]]:
    """Yields the rows of CSV that are not empty, each with the number of its line."""
    if delimiter == " ":
        block = without_padding(block)
    reader = csv.reader(io.StringIO(block), delimiter=delimiter, skipinitialspace=True, strict=strict)
    line = first_line
    try:
        for cells in reader:
            row = [cell.strip() for cell in cells]
            if any(row):
                yield line, row
            line = first_line + reader.line_num
    except csv.Error as error:
        raise ValueError(f"line {line}: a quote is out of place ({error})") from None


def are_words(cells: Row) -> bool:
    return not any(re.fullmatch(f"{NUMBER}|{PLACEHOLDER}|{SPREADSHEET_ERROR}", cell) for cell in cells)


def has_numbers(row: Row, *columns: int) -> bool:
    """Whether these cells of the row are numbers, with a decimal point or a decimal comma."""
    return all(column < len(row) and re.fullmatch(NUMBER, row[column].replace(",", ".")) for column in columns)


def are_mostly_numbers(table: list[Row], *columns: int) -> bool:
    return sum(has_numbers(row, *columns) for row in table) > len(table) / 2
