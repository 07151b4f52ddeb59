"""Recognises the header of a graph format at the top of a file, or the signs of a format that is not read."""

import re
from dataclasses import dataclass

# `kind` is the header's description of the graph, `rows` counts the data rows, and `first` and `second` are the
# highest ids in the two columns.
_HEADERS = {
    "Matrix Market": (
        r"(?i:%+ *MatrixMarket +matrix +coordinate(?! +complex))(?P<kind>.*)\n"
        r"( *(%.*)?\n)*"  # comments
        r" *(?P<first>\d+) +(?P<second>\d+) +(?P<rows>\d+)"
    ),
    "DIMACS": (
        r"((c\b.*)?\n)*"  # comments
        r"p +(?P<kind>sp|max|min|asn|edges?|col|tw) +(?P<first>\d+) +(?P<rows>\d+)"
    ),
    "KONECT": (
        r"% *(?P<kind>(sym|asym|bip) +(?!dynamic)\w+)"
        r"(.*\n% *(?P<rows>\d+) +(?P<first>\d+) +(?P<second>\d+))?"  # the counts are optional
    ),
    "SNAP": (
        r"(#.*\n)*?"  # comments
        r"# *(?P<kind>(Und|D)irected) graph"
        r"((.*\n#)+? Nodes: \d+ +Edges: (?P<rows>\d+))?"  # the counts are optional
    ),
}
_SYMMETRIC_KINDS = {"symmetric", "skew-symmetric", "hermitian"}
_UNDIRECTED_KINDS = _SYMMETRIC_KINDS | {"edge", "edges", "col", "tw", "sym", "bip", "undirected"}
# Each format that is not read, with how a line near its top may start.
_OTHER_FORMATS = {
    "a dense, complex or damaged Matrix Market file": [r"(?i:%+ *MatrixMarket)"],
    "a DIMACS file with no graph in it": [r"p (cnf|wcnf|aux) \w+ \w"],
    "a KONECT file in which edges come and go": [r"% *(sym|asym|bip) +dynamic"],
    "XML, HTML or RDF": [r"<(\?xml|!|graphml|gexf|html)", r"<\S+> <\S+> .* \.$", "@prefix "],
    "JSON, or Python's lists": [r"""[\[{(][\s\[{(]*(["']|-?\d+,)"""],
    "GML or DOT": [r'(strict )?(di)?graph\s*(\w+|".*")?\s*[\[{]', r"\S+ (--|-?->|=>) \S"],
    "Pajek, UCINET, GDF or LEDA": [r"(?i:\*(vertices|network|arcs|edges)\b|dl[\s,]+n ?=|nodedef>|LEDA\.GRAPH)"],
    "an adjacency list or matrix": [r"\w+: \d+( \d+)*\n\w+: \d", r"\A(([01](\.0+)?[ ,;\t]){3,}+.*\n){4}"],
    "a pointer to a file that Git LFS has not fetched": ["version https://git-lfs"],
}
_SEARCHED_CHARACTERS = 1000


@dataclass(frozen=True)
class Format:
    name: str = "a table"
    kind: frozenset[str] = frozenset()  # the header's own words, such as "pattern" and "symmetric"
    header_lines: int = 0
    row_count: int | None = None
    sizes: tuple[int, int] | None = None  # the ids of the two columns run from 1 to these

    @property
    def is_symmetric_matrix(self) -> bool:
        return bool(self.kind & _SYMMETRIC_KINDS)

    @property
    def is_undirected(self) -> bool:
        return bool(self.kind & _UNDIRECTED_KINDS)

    @property
    def is_bipartite(self) -> bool:
        return "bip" in self.kind

    def as_table(self, block: str) -> str:
        """Removes the letter before a DIMACS edge (a or e), and empties comments (c) and notes on vertices (n)."""
        if self.name != "DIMACS":
            return block
        return re.sub(r"\n(?:[ae]|[cn].*)", "\n", f"\n{block}")[1:]


def identify(top: str) -> Format:
    with_spaces = top.replace("\t", " ")
    for name, pattern in _HEADERS.items():
        if match := re.match(rf"\s*+{pattern}", with_spaces):
            return _format_of(name, match)
    return Format()


def _format_of(name: str, header: re.Match[str]) -> Format:
    found = header.groupdict()
    row_count = int(found["rows"]) if found["rows"] else None
    sizes = None
    if found.get("first"):
        sizes = int(found["first"]), int(found.get("second", found["first"]))
    kind = frozenset(found["kind"].lower().split())
    return Format(name, kind, header[0].count("\n") + 1, row_count, sizes)


def refuse_other_formats(top: str) -> None:
    for name, starts in _OTHER_FORMATS.items():
        if any(re.search(rf"^ *{start}", top[:_SEARCHED_CHARACTERS], re.MULTILINE) for start in starts):
            raise ValueError(f"line 1: this looks like {name}: save it as a table, or pass --columns if it is one")
