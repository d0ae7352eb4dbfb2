"""Whatever else reads bytecode. This folder needs no torch, and `make test-pythons` runs it on every Python."""

import runpy
import sys
import textwrap

import pytest

from gradsafe_plugins._python.heap import hides_its_variables, locals_of
from gradsafe_plugins.source.bytecode import attributes_read, attributes_used, line_at, names_in
from gradsafe_plugins.source.columns import columns_of
from gradsafe_plugins.source.ctx_uses import count_reads

MANY_NAMES = "y = " + ", ".join(f"g.name{number}" for number in range(300))


def function_with(body, **names):
    exec(f"def snippet(x, y=None):\n{textwrap.indent(body, '    ')}", names)
    return names["snippet"]


def short(value):
    return value[-40:] if isinstance(value, str) else None


@pytest.mark.parametrize(
    ("body", "names"),
    [
        ("return x.mask", {"mask"}),
        ("return y * x.mask + x.scale(y)", {"mask", "scale"}),
        ("x.count = y", set()),
        ("return y", set()),
        ("z = y; return x.mask", {"mask"}),
        ("x = y; return y", set()),
        (f"{MANY_NAMES}\nreturn x.mask", {"mask"}),
        ("return x", None),
        ("return x * y.mask", None),
        ("return y * x", None),
        ("return x[0]", None),
        ("return g(x, x.mask)", None),
        ("return lambda: x.mask", None),
        ("return locals()", None),
    ],
    ids=short,
)
def test_attributes_read_from_a_variable(body, names):
    assert attributes_read(function_with(body).__code__, "x") == names


@pytest.mark.parametrize(
    ("body", "count"),
    [
        ("return x * y", 1),
        ("return y * x + x", 2),
        ("return x[0]", 1),
        ("return x * y.shape", 1),
        ("return y * x.shape", 0),
        ("return x.new_ones(2), x.size(0)", 0),
        ("return torch.zeros_like(x)", 0),
        ("return [x * item for item in y]", 1),
        ("x = y; return y", 0),
        (f"{MANY_NAMES}\nreturn x.shape", 0),
    ],
    ids=short,
)
def test_reads_of_a_variables_values(body, count):
    assert count_reads(function_with(body).__code__, "x", False) == count


@pytest.mark.parametrize(
    ("body", "count"),
    [
        ("return x.mask * y", 1),
        ("return x.mask.shape", 0),
        ("x.mask = y", 0),
        ("return x.mask.exp(), x.mask", 2),
        ("return (y or g.zeros_like)(x.mask)", 0),
    ],
)
def test_reads_of_an_attributes_values(body, count):
    assert count_reads(function_with(body).__code__, "mask", True) == count


def test_names_of_nested_functions_count():
    code = function_with("def inner():\n    return state.mask, table['key']\nx.grad = y.step()").__code__
    assert names_in(code)[0] == {"state", "table"}
    assert names_in(code)[1] >= {"state", "table", "mask", "key", "grad", "step"}
    assert attributes_used(code) == {("load", "mask"), ("store", "grad"), ("load", "step")}


@pytest.mark.parametrize(
    ("body", "keeps"),
    [
        ("kept = locals()", True),
        ("kept = vars()", True),
        ("kept = vars(sys)", False),
        ("'{x}'.format(**locals())", False),
        ("'%(x)s' % locals()", False),
        ("pass", False),
    ],
)
def test_a_frame_that_keeps_its_locals_is_not_looked_into(body, keeps):
    def look():
        return hides_its_variables(sys._getframe(1)), locals_of(sys._getframe(1))

    hides, found = function_with(f"{body}\nreturn look()", look=look, sys=sys)(7)
    assert hides == (keeps and sys.version_info < (3, 13))  # from then on, a look writes nothing
    assert found.get("x") == (None if hides else 7)


class Spy:
    """Notes the instruction that calls it, adds to it or assigns to its items."""

    def __call__(self, *_):
        caller = sys._getframe(1)
        self.seen = caller.f_code, caller.f_lineno, caller.f_lasti
        return self

    __iadd__ = __setitem__ = __call__


@pytest.mark.parametrize(
    ("statement", "expression"),
    [
        ("y = str(x(1)) + str(2)", "x(1)"),
        ("y = str(1); x += 1", "x += 1"),
        ("if str(1): x[0] = str(2)", "x[0] = str(2)"),
        ("y = 'é', x.__call__(str(1))", "x.__call__(str(1))"),
    ],
)
def test_the_line_and_columns_of_an_instruction(statement, expression, tmp_path):
    path, spy = tmp_path / "program.py", Spy()
    path.write_text(f"def run(x):\n    y = 0\n    {statement}\n    return y\n", encoding="utf-8")
    run = runpy.run_path(str(path))["run"]
    for _ in range(20):  # Python rewrites the instructions of code that runs often
        run(spy)
        code, line, offset = spy.seen
        start, end = columns_of(code, line, offset)
        assert (line_at(code, offset), f"    {statement}"[start:end]) == (3, expression)


def test_an_invalid_escape_is_not_warned_of_again(tmp_path, recwarn):
    path, spy, statement = tmp_path / "program.py", Spy(), r"y = '\d\'', x(1)"
    path.write_text(f"def run(x):\n    {statement}\n", encoding="utf-8")
    runpy.run_path(str(path))["run"](spy)
    recwarn.clear()
    start, end = columns_of(*spy.seen)
    assert f"    {statement}"[start:end] == "x(1)"
    assert not [warning for warning in recwarn if "escape" in str(warning.message)]
