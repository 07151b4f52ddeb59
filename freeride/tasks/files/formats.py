"""What the top of a file says about it: the header of a graph format, or the signs of a format that is not read."""

import re
from typing import NamedTuple

_HEADERS = {
    "Matrix Market": r"(?i:%+ *MatrixMarket +matrix +coordinate(?! +complex))(?P<kind>.*)\n( *(%.*)?\n)*"
    r" *(?P<first>\d+) +(?P<second>\d+) +(?P<rows>\d+)",
    "DIMACS": r"((c\b.*)?\n)*p +(?P<kind>sp|max|min|asn|edges?|col|tw) +(?P<first>\d+) +(?P<rows>\d+)",
    "KONECT": r"% *(?P<kind>(sym|asym|bip) +(?!dynamic)\w+)(.*\n% *(?P<rows>\d+) +(?P<first>\d+) +(?P<second>\d+))?",
    "SNAP": r"(#.*\n)*?# *(?P<kind>(Und|D)irected) graph((.*\n#)+? Nodes: \d+ +Edges: (?P<rows>\d+))?",
}
UNDIRECTED = {"symmetric", "skew-symmetric", "hermitian", "edge", "edges", "col", "tw", "sym", "bip", "undirected"}
_OTHER_FORMATS = {
    "a dense, complex or damaged Matrix Market file": r"(?i:%+ *MatrixMarket)",
    "a DIMACS file with no graph in it": r"p (cnf|wcnf|aux) \w+ \w",
    "a KONECT file in which edges come and go": r"% *(sym|asym|bip) +dynamic",
    "XML, HTML or RDF": r"<(\?xml|!|graphml|gexf|html)|<\S+> <\S+> .* \.$|@prefix ",
    "JSON, or Python's lists": r"""[\[{(][\s\[{(]*(["']|-?\d+,)""",
    "GML or DOT": r'(strict )?(di)?graph\s*(\w+|".*")?\s*[\[{]|\S+ (--|-?->|=>) \S',
    "Pajek, UCINET, GDF or LEDA": r"(?i:\*(vertices|network|arcs|edges)\b|dl[\s,]+n ?=|nodedef>|LEDA\.GRAPH)",
    "an adjacency list or matrix": r"\w+: \d+( \d+)*\n\w+: \d|\A(([01](\.0+)?[ ,;\t]){3,}+.*\n){4}",
    "a pointer to a file that Git LFS has not fetched": r"version https://git-lfs",
}


class Format(NamedTuple):
    name: str
    kind: set[str]  # the header's own words, such as "pattern" and "symmetric"
    header_lines: int = 0
    row_count: int | None = None
    sizes: tuple[int, int] | None = None  # the ids of the two columns run from 1 to these

    def as_table(self, block: str) -> str:
        """A DIMACS line starts with a letter: a or e for an edge, c for a comment, and n for a note on a vertex."""
        return re.sub(r"\n(?:[ae]|[cn].*)", "\n", f"\n{block}")[1:] if self.name == "DIMACS" else block


def identify(top: str, *, may_be_any_table: bool) -> Format:
    for name, pattern in _HEADERS.items():
        if match := re.match(rf"\s*+{pattern}", top.replace("\t", " ")):
            counts = {key: int(value) for key, value in match.groupdict().items() if value and key != "kind"}
            sizes = (counts["first"], counts.get("second", counts["first"])) if "first" in counts else None
            return Format(name, {*match["kind"].lower().split()}, match[0].count("\n") + 1, counts.get("rows"), sizes)
    for name, pattern in _OTHER_FORMATS.items():
        if not may_be_any_table and re.search(rf"^ *({pattern})", top[:1000], re.MULTILINE):
            raise ValueError(f"line 1: this looks like {name}: save it as a table, or pass --columns if it is one")
    return Format("a table", set())
