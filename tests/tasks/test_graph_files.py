import bz2
import gzip
import lzma
import os
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, strategies

from freeride import FreeRideError
from freeride.tasks.files import dictionary, ids, pairs
from freeride.tasks.files.graphs import read_graph
from tests.helpers import ROOT

pytestmark = pytest.mark.lane("untimed")

CLEAN = [("1", "2"), ("2", "30"), ("30", "1")]
MATRIX = "%%MatrixMarket matrix coordinate "


def edges_of(content, **options):
    Path("graph").write_bytes(content.encode() if isinstance(content, str) else content)
    graph = read_graph(Path("graph"), **options)
    return list(zip(graph.vertices.texts(graph.sources), graph.vertices.texts(graph.targets), strict=True))


@pytest.mark.parametrize(
    "content",
    [
        "1 2\n2 30\n30 1",
        "  1   2\n\n2\t30 \n30 1\n\n",
        "# from to\n% more\n1\t2\n2\t30 # why\n// gone\n30\t1\n",
        "Source,Target,Weight\r\n1,2,0.5\r\n2,30,1\r\n30,1,2\r\n,,\r\n",
        "\ufeffFROM;TO\n1;2\n2;30\n30;1\n",
        "dst,src\n2,1\n30,2\n1,30\n",
        ",source,target\n0,1,2\n1,2,30\n2,30,1\n",
        "citing cited\n1 2\n2 30\n30 1\n",
        "Links, as of May\n\nsource,target\n1,2\n2,30\n30,1\n",
        '"a","b"\n"1","2"\n"2","30"\n"30","1"\n',
        "1::2::5::978300760\n2::30::3::978302109\n30::1::3::1\n",
        "1, 2\r2, 30\r30, 1\r",
        "1 2 \n2 30 \n30 1 \n",
        "1 2 3,5\n2 30 4,5\n30 1 0,5\n",
        "1,2,2020-01-05\n2,30,2020-01-06\n30,1,2020-01-07\n",
        "1\t2\n2\t30\n30\t1\n".encode("utf-16"),
        gzip.compress(b"1 2\n2 30\n30 1\n"),
        MATRIX + "pattern general\n% note\n30 30 3\n1 2\n2 30\n30 1\n",
        gzip.compress(f"{MATRIX}real general\r\n30 30 3\r\n1 2 .5\r\n2 30 1\r\n30 1 1\r\n".encode()),
        bz2.compress(b"1 2\n2 30\n30 1\n", 1),
        lzma.compress("1 2\n2 30\n30 1\n".encode("utf-16")),
        "My links\n1,2\n2,30\n30,1\n",
        "A small citation graph\n1 2\n2 30\n30 1\n",
        "My links,,\n,citing,cited\n0,1,2\n1,2,30\n2,30,1\n",
        "Unnamed: 0;citing;cited\n0;1;2\n1;2;30\n2;30;1\n",
        "#,citing,cited\n1,1,2\n2,2,30\n3,30,1\n",
        "year,citing,cited\n2020,1,2\n2020,2,30\n2021,30,1\n",
        "citing,cited,weight,year\n1,2,5,2020\n2,30,5,2020\n30,1,5,2021\n",
        "a,b,similarity\n1,2,0.5\n2,30,1\n30,1,1\n",
        "target,citing\n2,1\n30,2\n1,30\n",
        "follower_id,user_id\n1,2\n2,30\n30,1\n",
        "user_id,start,end,source,target\n9,8,7,1,2\n9,8,7,2,30\n9,8,7,30,1\n",
        "source,from,to\n9,1,2\n9,2,30\n9,30,1\n",
        "# dst src\n2 1\n30 2\n1 30\n",
        '"a",  "b"\n"1",  "2"\n"2",  "30"\n"30",  "1"\n',
        "source target\n1,2\n2,30\n30,1\n",
        "1 2 {}\n2 30 {'weight': 3}\n30 1 0.5\n",
        '1 2\n#7 8\n#note 5" disk\n2 30\n30 1\n\x1a',
        'source,target,note\n1,2,"two\n7,8,lines\n#tag"\n2,30,5" disk\n30,1,"# 1"\n',
        "%MatrixMarket matrix coordinate pattern general\n30 30 3\n1 2\n2 30\n30 1\n",
        "\ufeff%%matrixmarket MATRIX Coordinate Integer General\n\n%\n 30\t30 3\n1 2 7\n2 30 7\n30 1 7\n",
        "c roads\nc\np sp 30 3\nc arcs\na 1 2 7\na 2 30 7\nc more\na 30 1 7\n",
        "p max 30 3\nn 1 s\nn 30 t\na 1 2 7\na 2 30 7\na 30 1 7\n",
        "% asym posweighted\n% 3 30 30\n1 2 1 \n2 30 4 1200000000\n30 1 1 \n",
        "# Directed graph (each unordered pair of nodes is saved once): a.txt\n# Nodes: 3 Edges: 3\n1\t2\n2\t30\n30\t1",
    ],
)
def test_every_form_gives_the_same_edges(content):
    assert edges_of(content) == CLEAN


@pytest.mark.parametrize(
    "edges",
    [
        [("Ann Lee", "Bo"), ("Bo", "Zoë"), ("Zoë", "7")],
        [("+7", "7"), ("0", "7")],
        [("007", "7"), ("7", "08"), ("08", "007")],
        [("900000000000000001", "5"), ("5", "900000000000000002")],
        [(str(2**64 + 1), "-3"), ("-3", str(2**64 + 2))],
        [("node1", "node2"), ("node2", "node3")],
        [("a=b", "http://x/%20"), ("http://x/%20", "#rust"), ("NA", "a=b")],
        [("user1", "user3"), ("user1", "user2"), ("user2", "user3")],
    ],
)
def test_ids_stay_as_written(edges):
    assert edges_of("".join(f"{source},{target}\n" for source, target in edges)) == edges


def test_a_symmetric_matrix_has_both_directions_and_its_lone_vertices():
    assert sorted(edges_of(MATRIX + "pattern symmetric\n4 4 1\n2 1\n")) == [("1", "2"), ("2", "1")]
    assert len(read_graph(Path("graph")).vertices) == 4


def test_a_long_id_may_first_come_in_a_later_block(monkeypatch):
    monkeypatch.setattr(pairs, "BLOCK_CHARACTERS", 64)
    edges = [*CLEAN * 20, (str(2**31), "1"), *CLEAN * 20]
    assert edges_of("".join(f"{source} {target}\n" for source, target in edges)) == edges


def test_blocks_join_up(monkeypatch):
    monkeypatch.setattr(pairs, "BLOCK_CHARACTERS", 64)
    edges = np.random.default_rng(0).integers(10**15, size=(300, 2)).astype(str).tolist()
    lines = [f"{source} {target}\n" for source, target in edges]
    assert edges_of("".join([*lines[:150], "# halfway\n", *lines[150:]])) == list(map(tuple, edges))
    with pytest.raises(FreeRideError, match="line 301"):
        edges_of("".join(lines) + "5\n")


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ("", "no data rows"),
        ("source,target\n", "no data rows"),
        ("1 2\n3\n4 5\n", "graph, line 2: expected 2 columns"),
        ("1 2\n3\n", "graph, line 2: expected 2 columns separated by spaces"),
        ("1,2\n3,\n4,5\n", "graph, line 2: an id is empty"),
        ("1 2\n2 3\n3 4\nTotal 3\n", "graph, line 4: 'Total' stands among numeric ids"),
        ("1,2.0\n2,1.0\n", "graph, line 1: '2.0' stands among whole-number ids"),
        (b"PK\x03\x04\x00\x00", "graph, line 1: this is not text"),
        (gzip.compress(b"1 2\n" * 1000)[:-12], "cannot read graph"),
        pytest.param("1" * 2**21, "graph, line 1: longer than", id="endless line"),
        (MATRIX + "pattern general\n3 3 2\n1 2\n9 1\n", "graph, line 4: 9 is outside the header's 3 by 3"),
        (MATRIX + "pattern general\n3 3 99999999999\n", "the limits are"),
        (MATRIX + "pattern general\n3 3 2\n1 2\n", "line 2: the header states 2 rows, and the file has 1"),
        (MATRIX + "pattern general\n2 3 1\n1 2\n", "not square"),
        ("p sp 3 1\na 1 2 5\na 2 3 5\n", "line 1: the header states 1 rows, and the file has 2"),
        ("p edge 3 2\ne 1 2\ne 0 3\n", "line 3: 0 is outside"),
        ("% asym unweighted\n% 3 3 3\n1 2\n2 3\n", "the header states 3 rows"),
        ("# Directed graph: a\n# Nodes: 3 Edges: 3\n1 2\n", "the header states 3 rows"),
        ("id,citing,cited\n1,10,20\n2,20,30\n", "line 1: it is not clear which columns.*--columns.*'citing'"),
        (",citing\n0,10\n1,20\n", "--columns"),
        ("target,weight\n1,2\n2,3\n", "--columns"),
        ('"from" "to"\n"1" 10 20\n"2" 20 30\n', "line 2: 3 cells for 2 columns"),
        ("person,friend\nann,bob\nbob,cy\n", "line 1: 'person' may be a header.*--columns"),
        ("from,to\nann,bob\nfrom,to\nbob,cy\n", "line 3: 'from' repeats the header"),
        ("1 2 3 4\n2 3\n3 1 4\n", "line 1: 4 cells for 2 columns"),
        ("3 2\n2\n1 3\n2\n", "line 2: expected 2 columns"),
        ("4 5\n1 2\n2 3\n3 4\n4 1\n1 3\n", "line 1: 4 may count the vertices"),
        ("% no banner\n4 4 3\n1 2\n2 3\n3 4\n", "line 2: 3 cells"),
        ("ann bob\nann lee bob\n", "line 2: 3 cells for 2 columns"),
        ("from,to,weight\nann,bob,1\nLee, Ann,bob,2\n", "line 3: 4 cells for 3 columns"),
        ('1,2,"open\n2,3,x\n3,1,"too\n', "line 1: a quote is out of place"),
        ("1\t2\n2\t3\n3\t1\n#N/A\t1\n", "line 4: '#N/A' is a spreadsheet's error"),
        ("#REF!,bob\nann,bob\n", "line 1: '#REF!"),
        ("ann;bob\nbob;#WERT!\n", "line 2: '#WERT!' is a spreadsheet's error"),
        ("1.23457E+17,1.23458E+17\n", "line 1: '1.23457E\\+17' is a spreadsheet's error"),
        ("1,2\n2,NA\n3,NA\n", "line 2: 'NA' stands among numeric ids"),
        ("1e3,2\n2,1000\n", "line 1: '1e3' stands among whole-number ids"),
        ("ann,bob\n#python,bob\n", "line 2: '#python,bob' may be a row or a comment"),
        ("#python,bob\nann,bob\n", "line 1: '#python,bob' may be a row or a comment"),
        (MATRIX.replace("coordinate", "array") + "real general\n2 2\n1\n2\n3\n4\n", "dense"),
        ("c formula\np cnf 3 2\n1 -3 0\n2 3 0\n", "DIMACS file with no graph"),
        ("% sym dynamic\n1 2 +1 5\n1 2 -1 6\n", "edges come and go"),
        ('<?xml version="1.0"?>\n<graphml xmlns="x">\n', "XML"),
        ("<a> <knows> <b> .\n<b> <knows> <a> .\n", "RDF"),
        ('{"source": 1, "target": 2}\n{"source": 2, "target": 1}\n', "JSON"),
        ("(1, 2)\n(2, 3)\n", "Python"),
        ('Creator "me"\ngraph\n[\n  node\n  [\n', "GML"),
        ("digraph G {\n a -> b;\n}\n", "DOT"),
        ("a -> b\nb -> c\n", "DOT"),
        ('*Vertices 2\n1 "a"\n2 "b"\n*Arcs 1\n1 2\n', "Pajek"),
        ("1: 2 3\n2: 1 3\n", "adjacency list"),
        ("0,1,1,0\n1,0,0,0\n0,1,0,1\n1,0,0,0\n", "adjacency list or matrix"),
        ("version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12\n", "Git LFS"),
    ],
)
def test_what_is_unclear_is_named(content, complaint):
    with pytest.raises(FreeRideError, match=complaint):
        edges_of(content)


def test_names_lets_a_word_be_an_id():
    assert edges_of("1 2\n2 3\n3 4\nroot 3\n", names=True)[-1] == ("root", "3")


@pytest.mark.parametrize(
    "content",
    [
        "%MatrixMarket matrix coordinate pattern symmetric \n4 4 2\n2 1\n3 2\n",
        "c colouring\np edge 4 2\ne 1 2\ne 2 3\n",
        "p tw 4 2\n1 2\n2 3\n",
        "% sym unweighted\n% 2 4 4\n1 2\n2 3\n",
        "% sym unweighted\n1,2\n2,3\n",
        "# Undirected graph: a.txt\n# DBLP\n# Nodes: 3 Edges: 2\n# FromNodeId\tToNodeId\n1\t2\n2\t3\n",
    ],
)
def test_a_header_that_says_undirected_gives_both_directions(content):
    assert sorted(edges_of(content)) == [("1", "2"), ("2", "1"), ("2", "3"), ("3", "2")]


@pytest.mark.parametrize("counts", ["", "% 2 2 1\n"])
def test_the_two_sides_of_a_bipartite_graph_stay_apart(counts):
    assert sorted(edges_of(f"% bip unweighted\n{counts}1 1\n2 1\n")) == [("1", "3"), ("2", "3"), ("3", "1"), ("3", "2")]


@pytest.mark.parametrize(
    ("name", "vertices", "edge_count"),
    [
        ("one_percent.mtx", "1 2 3 4 5", 8),
        ("dimacs.gr", "1 2 3 4", 4),
        ("string.txt", "9606.P01 9606.P02 9606.P03 9606.P04", 4),
        ("idx_unknown.csv", "10 20 30", 3),
    ],
)
def test_files_as_people_download_them(name, vertices, edge_count):
    graph = read_graph(ROOT / "tests/inputs" / name)
    assert (sorted(graph.vertices.texts()), len(graph.sources)) == (vertices.split(), edge_count)


@pytest.mark.parametrize(
    ("content", "columns"),
    [
        ("id,Cited Paper,citing\n7,2,1\n8,30,2\n9,1,30\n", "citing, cited paper"),
        ("id,cited,citing\n7,2,1\n8,30,2\n9,1,30\n", "3,2"),
        ("Export of May,,\nid,cited,citing\n7,2,1\n8,30,2\n9,1,30\n", "citing,2"),
        ("# id cited citing\n7 2 1\n8 30 2\n9 1 30\n", "citing,cited"),
        (",0,1\n0,1,2\n1,2,30\n2,30,1\n", "2,3"),
        ("a 1 2\nb 2 30 5\nc 30 1\n", "2,3"),
    ],
)
def test_columns_chooses_by_name_or_number(content, columns):
    assert edges_of(content, columns=columns) == CLEAN


@pytest.mark.parametrize(
    ("columns", "complaint"),
    [
        *[(columns, "--columns takes 2 different") for columns in ("1", "1,2,3", "0,1", "a,a", "a,", "")],
        ("a,c", r"names out of \['a', 'b'\]"),
        ("a,1", "it is not clear which columns"),
        ("1,3", "line 2: expected 3 columns"),
    ],
)
def test_a_wrong_choice_of_columns_is_named(columns, complaint):
    with pytest.raises(FreeRideError, match=complaint):
        edges_of("a,b\n1,2\n", columns=columns)


def test_a_space_before_a_short_row_is_no_empty_cell():
    with pytest.raises(FreeRideError, match="line 2: expected 3 columns"):
        edges_of("7 1 2\n 2 30\n9 30 1\n", columns="2,3")


def test_a_first_row_that_may_be_a_header_is_settled_by_an_option():
    content = "person,friend\nann,bob\nbob,cy\n"
    assert edges_of(content, columns="friend,person") == [("bob", "ann"), ("cy", "bob")]
    assert edges_of(content, names=True)[0] == ("person", "friend")


def test_what_was_taken_is_printed_as_text(capsys):
    edges_of(",citing\x1b[2J,cited\n0,1,2\n1,2,3\n")
    printed = capsys.readouterr().out
    assert printed == "Read 2 rows of 'graph' as a table, from the columns 2 'citing\\x1b[2J', 3 'cited'\n"


def test_an_accent_is_one_letter_however_it_is_stored_and_other_bytes_are_kept():
    assert edges_of("Zoe\u0308,Bo\nBo,Zo\u00eb\n") == [("Zoë", "Bo"), ("Bo", "Zoë")]
    assert edges_of(b"Zo\xeb,Bo\nBo,Zo\xe9\n") == [("Zo\udceb", "Bo"), ("Bo", "Zo\udce9")]


@pytest.mark.parametrize("twin", ["ann lee", "Ann\xa0Lee", "Ann Lee.", "\uff21nn Lee"])
def test_ids_that_look_alike_stay_apart_with_a_warning(twin, capsys):
    assert edges_of(f"Ann Lee,Bo\nBo,{twin}\n") == [("Ann Lee", "Bo"), ("Bo", twin)]
    assert f"'Ann Lee' and {twin!r} look alike" in capsys.readouterr().err


def test_names_and_quoted_lines_join_up_across_blocks_in_the_order_that_checkpoints_rely_on(monkeypatch):
    monkeypatch.setattr(ids, "LEAST_BATCH_BYTES", 500)
    monkeypatch.setattr(pairs, "BLOCK_CHARACTERS", 64)
    numbers = np.random.default_rng(0).integers(900, size=(1500, 2)).tolist()
    edges = [
        tuple(f"v{end}" if end % 3 and row > 600 else str(end) for end in ends) for row, ends in enumerate(numbers)
    ]
    notes = ['"a\n1,2\nb"' if row % 50 == 49 else "c" for row in range(len(edges))]
    content = "from,to,note\n" + "".join(f"{a},{b},{note}\n" for (a, b), note in zip(edges, notes, strict=True))
    assert edges_of(content) == edges
    seen = list(dict.fromkeys(end for edge in edges for end in edge))
    in_order = [end for end in reversed(seen) if end[0] == "v"] + sorted(filter(str.isdigit, seen), key=int)
    assert read_graph(Path("graph")).vertices.texts() == in_order
    with pytest.raises(FreeRideError, match="line 1562: '#N/A'"):
        edges_of(content + "v1,#N/A,c\n")


TEXTS = strategies.binary(min_size=1, max_size=2) | strategies.sampled_from([b"ab", b"ba", b"a", b"A"])


@given(strategies.lists(strategies.lists(strategies.tuples(TEXTS, TEXTS), max_size=20), min_size=1, max_size=3))
def test_encoding_in_groups_gives_what_arrow_gives(blocks):
    encoder = dictionary.Encoder()
    for rows in blocks:
        encoder.add(*(pa.array([row[column] for row in rows], pa.binary()) for column in (0, 1)))
    texts = [text for rows in blocks for row in rows for text in row]
    expected = pa.array(texts, pa.binary()).dictionary_encode()
    distinct, indices = encoder.encode()
    assert (distinct.to_pylist(), indices.tolist()) == (expected.dictionary.to_pylist(), expected.indices.to_pylist())


def test_a_pipe_and_a_misleading_name_are_read_by_their_content():
    content = MATRIX + "pattern general\n3 3 1\n1 2\n"
    reading, writing = os.pipe()
    with open(reading), open(writing, "wb") as pipe:
        pipe.write(gzip.compress(content.encode()))
        pipe.close()
        assert len(read_graph(Path(f"/dev/fd/{reading}")).vertices) == 3
    Path("unpacked.gz").write_text(content)
    assert len(read_graph(Path("unpacked.gz")).vertices) == 3


@pytest.mark.parametrize("kind", ["<i8", ">u2"])
def test_an_array_of_edges(kind):
    np.save("edges.npy", np.array(CLEAN, int).astype(kind))
    assert edges_of(Path("edges.npy").read_bytes()) == CLEAN
    np.save("edges.npy", np.array(CLEAN, int).astype(kind).T)
    with pytest.raises(FreeRideError, match=r"the shape \(edges, 2\)"):
        read_graph(Path("edges.npy"))
