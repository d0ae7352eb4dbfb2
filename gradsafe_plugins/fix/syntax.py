"""This module reads source files as LibCST trees, and changes them without disturbing any other byte.

The modules named *_edits.py build their edits from the classes and helpers here. They cannot use source/syntax.py,
because the trees of Python's `ast` lose the comments and the layout.
"""

from __future__ import annotations

import glob
import os
import tokenize
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any, Callable, Iterator, NamedTuple, Sequence, TypeVar

import libcst as cst
from libcst import metadata

from gradsafe_plugins.report.roots import is_installed

MAX_SOURCE_BYTES = 2_000_000

_HEADED = (cst.If, cst.While, cst.For, cst.With)  # statements with an expression in their first line
Node = TypeVar("Node", bound=cst.CSTNode)
Statement = TypeVar("Statement", bound=cst.BaseStatement)

_ATOMS = (cst.Name, cst.Attribute, cst.Subscript, cst.Call, cst.BaseNumber, cst.List, cst.ListComp)  # need no brackets
_TIGHT_EQUAL = cst.AssignEqual(cst.SimpleWhitespace(""), cst.SimpleWhitespace(""))


class NotTried(Exception):
    """A file or a kind of edit is of no use here, and the message tells the user why.

    A generator of edits ends by raising this. Its message is shown only if the generator has yielded nothing.
    """


class Source:
    """A Source is one version of one file, with its syntax tree."""

    def __init__(self, path: str, data: bytes) -> None:
        self.path = path
        self._lines = data.splitlines(keepends=True)  # a lone CR ends a line for Python, but not for tokenize
        if len(data) > MAX_SOURCE_BYTES:
            raise NotTried(f"{path} is larger than {MAX_SOURCE_BYTES // 10**6} MB")
        try:
            self._encoding = tokenize.detect_encoding(iter(self._lines).__next__)[0]
            self.module = cst.parse_module(data.decode(self._encoding))
            wrapper = metadata.MetadataWrapper(self.module, unsafe_skip_copy=True)
            self._spans = wrapper.resolve(metadata.PositionProvider)
            self._parents = wrapper.resolve(metadata.ParentNodeProvider)
            self._scopes = wrapper.resolve(metadata.ScopeProvider)
            self._printed = self._lines_of(self.module)
        except (SyntaxError, UnicodeError, RecursionError, cst.ParserSyntaxError, cst.CSTValidationError) as error:
            raise NotTried(f"LibCST cannot parse {path}: {str(error).splitlines()[0]}") from None

    def text(self, node: cst.CSTNode) -> str:
        return self.module.code_for_node(node)

    def line(self, node: cst.CSTNode) -> int:
        return self._spans[node].start.line

    def parent(self, node: cst.CSTNode) -> cst.CSTNode:
        return self._parents[node]

    def imported_as(self, node: cst.CSTNode) -> str:
        """Return a name such as "torch.nn.functional.relu" for `F.relu`, or "" unless only an import binds it."""
        scope = self._scopes.get(node)
        names = scope.get_qualified_names_for(node) if scope and isinstance(node, (cst.Name, cst.Attribute)) else ()
        is_imported = len(names) == 1 and all(name.source is metadata.QualifiedNameSource.IMPORT for name in names)
        return next(iter(names)).name if is_imported and "(" not in self.text(node) else ""

    def binds(self, statement: cst.CSTNode, name: str) -> str | None:
        """Return `name` if it is an imported package at the statement, "" if it is anything else, None if unbound."""
        scope = next(filter(None, map(self._scopes.get, self.enclosing(statement))))
        bindings = scope[name]
        is_imported = all(isinstance(getattr(binding, "node", None), cst.Import) for binding in bindings)
        return None if not bindings else name if is_imported else ""

    def enclosing(self, node: cst.CSTNode) -> list[cst.CSTNode]:
        """Return the node and all the nodes that contain it, innermost first."""
        chain = [node]
        while chain[-1] is not self.module:
            chain.append(self.parent(chain[-1]))
        return chain

    def code_at(self, line: int) -> list[cst.CSTNode]:
        """Return the simple statements that cover a line, or the expressions in the header of a compound one."""
        found: list[cst.CSTNode] = []
        pending: list[cst.CSTNode] = [self.module]
        while pending:
            node = pending.pop()
            is_header = isinstance(node, (cst.BaseExpression, cst.WithItem)) and isinstance(self.parent(node), _HEADED)
            if isinstance(node, cst.BaseSmallStatement) or is_header:
                found.append(node)
            else:
                children = filter(self._spans.get, node.children[::-1])
                pending += [child for child in children if self.line(child) <= line <= self._spans[child].end.line]
        return found

    def render(self, changes: Sequence[Change]) -> bytes:
        """Apply the changes that are in this file, and return its new bytes."""
        edited = self._lines_of(self.module.visit(_Rewriter(changes)))
        if len(self._lines) != len(self._printed):
            raise NotTried(f"LibCST does not reproduce the lines of {self.path}")
        # LibCST drops a few oddities, such as a space before `except X :`. Untouched lines keep their own bytes.
        for first, start, size in SequenceMatcher(None, self._printed, edited, autojunk=False).get_matching_blocks():
            edited[start : start + size] = self._lines[first : first + size]
        return b"".join(edited)

    def _lines_of(self, module: cst.Module) -> list[bytes]:
        return module.code.encode(self._encoding).splitlines(keepends=True)


class Change(NamedTuple):
    """A Change replaces `node` with `rewrite(node)`. Changes inside that node are applied first."""

    source: Source
    node: cst.CSTNode
    rewrite: Callable[[Any], Any]


class Edit(NamedTuple):
    """An Edit is a set of changes that are tried together."""

    summary: str
    changes: list[Change]
    assumptions: tuple[str, ...] = ()  # each completes "It assumes that ..."; a safe edit has none
    may_differ: bool = False  # the edit may change the gradient on purpose

    def render(self) -> dict[str, bytes]:
        """Return the new contents of each file that the edit changes, by real path."""
        sources = dict.fromkeys(change.source for change in self.changes)
        return {source.path: source.render(self.changes) for source in sources}


class Workspace:
    """A Workspace holds the user's files as first read, and as edited so far. It never writes to the disk."""

    def __init__(self) -> None:
        self.edited: dict[str, bytes] = {}  # the contents after the edits so far, by real path
        self.problems: dict[str, str] = {}  # why a file cannot be edited, by real path
        self._original: dict[str, bytes] = {}
        self._parsed: dict[tuple[str, bytes], Source] = {}

    def contents(self, file: str) -> bytes:
        """Return the file's bytes before any edit."""
        path = os.path.realpath(file)
        if path not in self._original:
            try:
                self._original[path] = Path(path).read_bytes()
            except OSError as error:
                self.problems[path] = f"{file} cannot be read: {error.strerror}"
        return self._original.get(path, b"")

    def project_files(self, imported: list[str]) -> list[str]:
        """Return the imported files, and the scripts near the working folder, which may use the same model."""
        nearby = (path for depth in range(3) for path in glob.glob("*/" * depth + "*.py") if not is_installed(path))
        readable = (path for path in (*imported, *nearby) if os.path.isfile(path) and os.access(path, os.R_OK))
        return sorted(set(map(os.path.realpath, readable)))

    def source(self, file: str) -> Source | None:
        path = os.path.realpath(file)
        key = path, self.edited.get(path) or self.contents(path)
        if key not in self._parsed and path not in self.problems:
            try:
                self._parsed[key] = Source(*key)
            except NotTried as error:
                self.problems[path] = str(error)
        return self._parsed.get(key)

    def code_at(self, file: str, line: int) -> Iterator[tuple[Source, cst.CSTNode]]:
        if source := self.source(file):
            yield from ((source, node) for node in source.code_at(line))


class _Rewriter(cst.CSTTransformer):
    """This transformer applies changes to a syntax tree."""

    def __init__(self, changes: Sequence[Change]) -> None:
        super().__init__()
        self._changes = changes

    def on_leave(self, original_node: Any, updated_node: Any) -> Any:
        for change in self._changes:
            if change.node is original_node:
                updated_node = change.rewrite(updated_node)
        # Two changes may have added statements around the same statement.
        if isinstance(updated_node, cst.FlattenSentinel):
            nested = (node if isinstance(node, cst.FlattenSentinel) else [node] for node in updated_node)
            return cst.FlattenSentinel([node for nodes in nested for node in nodes])
        return updated_node


def walk(node: cst.CSTNode) -> Iterator[cst.CSTNode]:
    yield node
    for child in node.children:
        yield from walk(child)


def find(node: cst.CSTNode, kind: type[Node]) -> list[Node]:
    """Return the nodes of one kind within `node`, outermost first."""
    return [inner for inner in walk(node) if isinstance(inner, kind)]


def names_in(node: cst.CSTNode) -> set[str]:
    return {name.value for name in find(node, cst.Name)}


def variables_in(node: cst.CSTNode) -> list[cst.CSTNode]:
    """Return the variables, attributes and items in `node`, but not a keyword or the name after a dot."""
    labels = {getattr(inner, "attr", None) or getattr(inner, "keyword", None) for inner in walk(node)}
    return [inner for inner in walk(node) if is_variable(inner) and inner not in labels]


def assigned_in(node: cst.CSTNode) -> list[cst.CSTNode]:
    """Return the names, attributes and items that the statements in `node` bind."""
    binders = (cst.AssignTarget, cst.AugAssign, cst.AnnAssign, cst.For, cst.NamedExpr, cst.Del)
    targets: list[cst.CSTNode] = [inner.target for inner in walk(node) if isinstance(inner, binders)]
    for target in targets:
        if isinstance(target, (cst.Tuple, cst.List)):
            targets += [element.value for element in target.elements]
    return [target for target in targets if not isinstance(target, (cst.Tuple, cst.List))]


def called_name(call: cst.Call) -> str:
    if isinstance(call.func, cst.Attribute):
        return call.func.attr.value
    return call.func.value if isinstance(call.func, cst.Name) else ""


def keyword(call: cst.Call, name: str) -> cst.Arg | None:
    return next((arg for arg in call.args if arg.keyword and arg.keyword.value == name), None)


def is_variable(node: cst.CSTNode) -> bool:
    """Return whether the node can be assigned to and evaluated twice without effect, as `a.b[i]` can."""
    if isinstance(node, cst.Subscript):
        return is_variable(node.value) and not find(node, cst.Call)
    if isinstance(node, cst.Attribute):
        return is_variable(node.value)
    return isinstance(node, cst.Name) and node.value not in ("True", "False", "None")


def suspends(node: cst.CSTNode) -> bool:
    return any(isinstance(inner, (cst.Yield, cst.Await, cst.Asynchronous)) for inner in walk(node))


def abridged(text: str) -> str:
    words = " ".join(text.split())
    return words if len(words) <= 40 else words[:37] + "..."


def bracketed(node: cst.BaseExpression) -> cst.BaseExpression:
    if isinstance(node, _ATOMS) or node.lpar:
        return node
    return node.with_changes(lpar=[cst.LeftParen()], rpar=[cst.RightParen()])


def called(method: str, node: cst.BaseExpression) -> cst.Call:
    """Return the expression `node.method()`."""
    return cst.Call(cst.Attribute(bracketed(node), cst.Name(method)))


def assignment(target: Any, value: cst.BaseExpression, replaces: cst.BaseSmallStatement) -> cst.Assign:
    return cst.Assign([cst.AssignTarget(target.deep_clone())], value, semicolon=replaces.semicolon)


def with_keyword(call: cst.Call, name: str, value: str) -> cst.Call:
    added = cst.Arg(cst.parse_expression(value), cst.Name(name), _TIGHT_EQUAL)
    if not call.args:
        return call.with_changes(args=[added])
    *others, last = call.args
    added = added.with_changes(comma=last.comma, whitespace_after_arg=last.whitespace_after_arg)
    last = last.with_changes(comma=cst.MaybeSentinel.DEFAULT, whitespace_after_arg=cst.SimpleWhitespace(""))
    return call.with_changes(args=[*others, last, added])


def without_argument(call: cst.Call, name: str) -> cst.Call:
    kept = [arg for arg in call.args if arg is not keyword(call, name)]
    if kept and kept[-1] is not call.args[-1]:
        last = call.args[-1]
        kept[-1] = kept[-1].with_changes(comma=last.comma, whitespace_after_arg=last.whitespace_after_arg)
    return call.with_changes(args=kept)


def statement_of(source: Source, node: cst.CSTNode) -> cst.BaseStatement:
    """Return the line, or the compound statement, that holds a node."""
    return next(outer for outer in source.enclosing(node) if isinstance(outer, cst.BaseStatement))


def leading_lines(statement: cst.BaseStatement) -> list[cst.EmptyLine]:
    """Return the blank lines and comments above a statement."""
    return list(getattr(statement, "leading_lines", ()))


def with_lines_above(statement: Statement, lines: Sequence[cst.EmptyLine]) -> Statement:
    return statement.with_changes(leading_lines=lines)


def without_blank_lines(statement: Statement) -> Statement:
    return with_lines_above(statement, [line for line in leading_lines(statement) if line.comment])


def replaced(source: Source, statement: cst.BaseStatement, new: Sequence[cst.BaseStatement] = ()) -> Change:
    """Return the change that puts `new` in a statement's place, or that removes the statement."""
    return Change(source, statement, lambda _: cst.FlattenSentinel(new))


def inserted(source: Source, node: cst.CSTNode, before: Sequence[Any] = (), after: Sequence[Any] = ()) -> Change:
    """Return the change that puts other statements before and after the statement `node`."""
    return Change(source, node, lambda updated: cst.FlattenSentinel([*before, updated, *after]))


def surround(source: Source, node: cst.CSTNode, before: str, after: str = "") -> Change | None:
    """Put code before and after the statement that holds `node`. Return None where it cannot, as at an `elif`."""
    earlier, later = cst.parse_module(before).body, cst.parse_module(after).body
    statement = statement_of(source, node)
    small = next((outer for outer in source.enclosing(node) if isinstance(outer, cst.BaseSmallStatement)), None)
    if small and not (isinstance(statement, cst.SimpleStatementLine) and len(statement.body) == 1):
        # The statement shares its line, as in `a; b` or `if c: b`.
        first, last = (
            [line.body[0] for line in lines if isinstance(line, cst.SimpleStatementLine)] for lines in (earlier, later)
        )
        if len(first) + len(last) < len(earlier) + len(later):
            return None
        return inserted(source, small, first, last)
    if isinstance(source.parent(statement), cst.If):  # an `elif`
        return None

    def rewrite(updated: cst.BaseStatement) -> cst.FlattenSentinel[cst.BaseStatement]:
        opening = with_lines_above(earlier[0], leading_lines(updated))
        return cst.FlattenSentinel([opening, *earlier[1:], with_lines_above(updated, []), *later])

    return Change(source, statement, rewrite)


def preceded_by(new: cst.BaseStatement, statement: Any) -> Any:
    """Put `new` between a statement and the comments above it, unless another change has done so."""
    if isinstance(statement, cst.FlattenSentinel):
        return statement
    return cst.FlattenSentinel([with_lines_above(new, leading_lines(statement)), with_lines_above(statement, [])])
