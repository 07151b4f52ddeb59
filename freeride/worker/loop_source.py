"""Reads in a task's source whether a resume may skip one of its loops whole.

A resume ends such a loop as if its items had run out, and runs none of its steps. The code after it must not be able
to tell.
"""

import ast
import functools
import inspect
import linecache
from collections.abc import Iterator
from types import FrameType

_FOR = ast.For | ast.AsyncFor
_COMPREHENSION = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp


@functools.cache
def _tree(file: str) -> ast.Module:
    try:
        return ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:  # it is being edited
        return ast.parse("")


def exit_leads_to_the_next_line(frame: FrameType) -> bool:
    """Says whether a frame that has just left a loop early goes on where the loop's natural end would.

    It does after a plain `break`. It does not after `return`, an exception, or a `break` that skips an `else`.
    """
    position = inspect.getframeinfo(frame, context=0).positions
    return position is not None and (position.lineno, position.col_offset) in _plain_exits(frame.f_code.co_filename)


@functools.cache
def _plain_exits(file: str) -> set[tuple[int, int]]:
    """Returns the position of each such `break`, and of each `for`, where a wrapper like islice() can end the loop."""
    exits: list[ast.stmt | ast.expr] = []
    for node in ast.walk(_tree(file)):
        if isinstance(node, _FOR) and not node.orelse:
            exits += [node, node.iter, *_breaks_of(node)]
    return {(node.lineno, node.col_offset) for node in exits}


def _breaks_of(parent: ast.AST) -> Iterator[ast.Break]:
    for node in ast.iter_child_nodes(parent):
        if isinstance(node, ast.Break):
            yield node
        elif not isinstance(node, _FOR | ast.While):
            yield from _breaks_of(node)


@functools.cache
def variable_read_afterwards(file: str, line: int) -> str | None:
    """Finds a variable that the `for` loop at this line assigns, and that is then read before it is assigned again."""
    for function in ast.walk(_tree(file)):
        if isinstance(function, ast.FunctionDef | ast.AsyncFunctionDef):
            nodes = list(_in_running_order(function))
            for node in nodes:
                if isinstance(node, _FOR) and node.lineno <= line <= (node.iter.end_lineno or 0):
                    return _first_read(node, nodes)
    return None


def _first_read(loop: ast.For | ast.AsyncFor, nodes: list[ast.AST]) -> str | None:
    last_line = loop.body[-1].end_lineno or 0
    names = [node for node in nodes if isinstance(node, ast.Name) and node.lineno >= loop.lineno]
    # `+=` changes an array or a list in place, and that may well be in the state.
    updated = {node.target for node in nodes if isinstance(node, ast.AugAssign)}
    assignments = {name for name in names if isinstance(name.ctx, ast.Store)} - updated
    assigned = {name.id for name in assignments if name.lineno <= last_line}
    for name in names:
        if name.lineno > last_line and name.id in assigned:
            if name not in assignments and not isinstance(name.ctx, ast.Del):
                return name.id
            assigned.remove(name.id)
    return None


def _in_running_order(parent: ast.AST) -> Iterator[ast.AST]:
    """Yields the nodes below `parent`, except for inner functions and a comprehension's own variables."""
    children = list(ast.iter_child_nodes(parent))
    # A value is computed before its target is assigned, so it is moved to the front.
    if isinstance(parent, ast.Assign | ast.AnnAssign | ast.NamedExpr):
        children.sort(key=lambda child: child is not parent.value)
    elif isinstance(parent, _FOR):
        children.sort(key=lambda child: child is not parent.iter)
    own: set[str] = set()
    if isinstance(parent, _COMPREHENSION):
        own = {name.id for each in parent.generators for name in ast.walk(each.target) if isinstance(name, ast.Name)}
    for child in children:
        if not isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
            for node in (child, *_in_running_order(child)):
                if not (isinstance(node, ast.Name) and node.id in own):
                    yield node
