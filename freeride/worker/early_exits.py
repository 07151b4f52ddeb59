"""Tells whether a resume may pass over a loop that the task left before its items ran out.

A resume ends such a loop as if they had run out. After a plain `break` that leads to the same line. After `return`,
an exception, or a `break` that skips an `else`, it does not.
"""

import ast
import functools
import inspect
import linecache
from collections.abc import Iterator
from types import FrameType


def leads_to_the_next_line(frame: FrameType) -> bool:
    """`frame` is the one that is letting go of the loop's iterator."""
    position = inspect.getframeinfo(frame, context=0).positions
    return position is not None and (position.lineno, position.col_offset) in _plain_exits(frame.f_code.co_filename)


@functools.cache
def _plain_exits(file: str) -> set[tuple[int, int]]:
    """Each such `break`, and the `for` itself, where a wrapper such as islice() ends the loop."""
    exits: list[ast.stmt | ast.expr] = []
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:  # it is being edited
        return set()
    for node in ast.walk(tree):
        if isinstance(node, ast.For | ast.AsyncFor) and not node.orelse:
            exits += [node, node.iter, *_breaks_of(node)]
    return {(node.lineno, node.col_offset) for node in exits}


def _breaks_of(parent: ast.AST) -> Iterator[ast.Break]:
    for node in ast.iter_child_nodes(parent):
        if isinstance(node, ast.Break):
            yield node
        elif not isinstance(node, ast.For | ast.AsyncFor | ast.While):
            yield from _breaks_of(node)
