"""Decides which of a table's columns hold the two ids and the rating, from --columns or from the header's names.

The patterns here match a name in lower case, with nothing but its letters and digits. A column is an index from 0,
or None if it was not found.
"""

import re

from freeride.tasks.files.syntax import Row, are_mostly_numbers

_ID = "(node|vertex|user|page)?(id|idx|index|name)?"
_ENDS_OF_AN_EDGE = [
    (f"(source|src){_ID}", f"(target|tgt|dst|dest|destination){_ID}"),
    (f"(from|start|origin){_ID}", f"(to|end|destination){_ID}"),
    ("(node|vertex|id|user)(1|a|id1|1id)", "(node|vertex|id|user)(2|b|id2|2id)"),
]
_USER_AND_ITEM = (f"(user|customer|reviewer|uid){_ID}", f"(item|movie|film|product|book|iid){_ID}|isbn|asin")
_RATING = ["(book)?ratings?|stars|overall", "score|value|weight"]
# These hold neither an id nor a rating. The first two, with no name, are pandas' index.
_INDEX_OR_TIME = r"|unnamed\d+|\w*(timestamp|datetime)|(unix\w*)?time|date|year|ts|since|created\w*"
# These describe an edge, and so hold no id.
_ATTRIBUTE = (
    r"w|\w*(weight|score|count|type|label|sign|distance|length|cost|amount|similarity|comment|note|remark|text)s?"
)


def choose(header: Row, table: list[Row], count: int, chosen: list[str]) -> list[int] | None:
    """Returns `count` different columns, or None if it is unclear which. `chosen` has the words of --columns."""
    if chosen:
        found = [int(word) - 1 if word.isdecimal() else _find(header, _plain(word)) for word in chosen]
    elif header and table:
        found = _by_their_names(header, table, count)
    else:
        return list(range(count))
    columns = [column for column in found if column is not None]
    return columns if len(set(columns)) == count else None


def are_named_in(row: Row, chosen: list[str]) -> bool:
    """Whether the row has the names in --columns, or else usual names for both ids."""
    names = [word for word in chosen if not word.isdecimal()]
    if names:
        return all(_find(row, _plain(name)) is not None for name in names)
    return None not in _id_columns(row, for_ratings=True)


def _by_their_names(header: Row, table: list[Row], count: int) -> list[int | None]:
    """Takes the columns with usual names. It adds others only if exactly as many are left as are missing."""
    for_ratings = count == 3
    ids = _id_columns(header, for_ratings=for_ratings)
    rating = _find(header, *_RATING)
    found = [*ids, rating] if for_ratings else ids
    missing_count = found.count(None)

    width = max(map(len, table))
    unknown = [column for column in range(min(width, len(header))) if column not in (*ids, rating)]
    left = [column for column in unknown if not _is_called(header[column], _INDEX_OR_TIME)]
    if left and found == [left[0] - 1, None, left[0] + 1]:
        # A column between the user and the rating is the item, unless a later one is called an id.
        left = [left[0], *(column for column in left[1:] if _is_called(header[column], ".*id"))]
    if None not in ids:
        left = [column for column in left if are_mostly_numbers(table, column)]  # only the rating can be missing
    elif missing_count == ids.count(None) and len(left) > missing_count:
        left = [column for column in left if not _is_called(header[column], _ATTRIBUTE)]  # only ids are missing

    if len(left) != missing_count:
        return found
    return [left.pop(0) if column is None else column for column in found]


def _id_columns(header: Row, *, for_ratings: bool) -> list[int | None]:
    pairs = [*_ENDS_OF_AN_EDGE, _USER_AND_ITEM]
    if for_ratings:
        pairs.reverse()
    for pair in pairs:
        columns = [_find(header, pattern) for pattern in pair]
        if None not in columns:
            return columns
    # With no whole pair, each id is looked for alone. But "user" alone does not say which end of an edge it is.
    if not for_ratings:
        pairs.remove(_USER_AND_ITEM)
    first_ids, second_ids = zip(*pairs, strict=True)
    return [_find(header, *first_ids), _find(header, *second_ids)]


def _find(header: Row, *patterns: str) -> int | None:
    """Tries the patterns in turn, and returns the first column that one matches."""
    for pattern in patterns:
        for column, name in enumerate(header):
            if _is_called(name, pattern):
                return column
    return None


def _is_called(name: str, pattern: str) -> bool:
    return re.fullmatch(pattern, _plain(name)) is not None


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())
