"""Whether a value is loaded in order to be called, as told from bytecode."""

import sys
import textwrap

import pytest

from gradsafe_plugins.source.callees import Use, bytecode_of

CALL, WITH_OUT, OTHER = Use.CALL, Use.CALL_WITH_OUT, Use.OTHER
MANY_NAMES = "if not x: " + ", ".join(f"x.name{number}" for number in range(300))

LOOKUPS = [
    ("m.f(x)", CALL),
    ("return m.f(x, x + 1)", CALL),
    ("m.f(x, alpha=2)", CALL),
    ("m.f(g(x), g(g(x)))", CALL),
    ("m.f(g(x, out=x))", CALL),
    ("g(m.f(x), out=x)", CALL),
    ("m.f(x if x else g(x))", CALL),
    ("m.f(x and g(x) or 2)", CALL),
    ("m.f([g(item) for item in (x, x)])", CALL),
    ("m.f(lambda: x)", CALL),
    ("m.f(x, 'out')", CALL),
    ("m.f(x, ('out',))", CALL),
    ("m.f(x, out=x)", WITH_OUT),
    ("m.f(x, out=g(x), alpha=2)", WITH_OUT),
    ("m.f(x, **{'out': x})", WITH_OUT),
    ("m.f(*[x], out=x)", WITH_OUT),
    ("getattr(m, 'f')(x)", CALL),
    ("getattr(m, 'f')(x, out=x)", WITH_OUT),
    ("h = m.f\nh(x)", CALL),
    ("h = m.f\nh(x)\nh(x, out=x)", WITH_OUT),
    ("h = getattr(m, 'f')\nh(x)", CALL),
    ("h = m.f\nfor _ in range(2):\n    h(x)", CALL),
    (f"{MANY_NAMES}\nm.f(x)", CALL),
    ("(m.f if x else g)(x)", CALL),
    ("(g if not x else m.f)(x, out=x)", WITH_OUT),
    ("(not x or m.f)(x)", CALL),
    ("h = m.f if x else g\nh(x)", CALL),
    ("h = m.f; h(x)", CALL),
    ("k, h = g, m.f\nh(x)", CALL),
    ("h, k = m.f, g\nh(x)", CALL),
    ("h, k = m.f, g\nk(x)\nreturn h", OTHER),
    ("h = m.f\nreturn x + h(x)", CALL),
    ("k = g\nh = m.f; k(x)\nreturn h", OTHER),
    ("h = m.f\ng(h, x)", OTHER),
    ("g(m.f if x else g)", OTHER),
    ("x, h, k = x, m.f, g\nh(x)", CALL),
    ("h = k = m.f\nh(x)\nreturn k", OTHER),
    ("return m.f", OTHER),
    ("m.f", OTHER),
    ("g(m.f)", OTHER),
    ("g(x, m.f)", OTHER),
    ("g(m.f, x)", OTHER),
    ("g(m.f, out=x)", OTHER),
    ("g(key=m.f)", OTHER),
    ("g(getattr(m, 'f'))", OTHER),
    ("x is m.f", OTHER),
    ("m.f is x", OTHER),
    ("g(m.f == x)", OTHER),
    ("g([m.f, x])", OTHER),
    ("{'f': m.f}", OTHER),
    ("{m.f: g}[g](x)", OTHER),
    ("[m.f, g][1](x)", OTHER),
    ("{True: g, False: g}[x is m.f](x)", OTHER),
    ("(g if m.f is x else g)(x)", OTHER),
    ("m.f.__repr__()", OTHER),
    ("g.kept = m.f", OTHER),
    ("h = m.f", OTHER),
    ("h = m.f\nh(x)\nreturn h", OTHER),
    ("h = m.f\nh(x)\ng(x, h)", OTHER),
    ("h = m.f\nreturn lambda: h", OTHER),
    ("h = m.f\nk = h\nh = k", OTHER),
    ("def inner(h=m.f): pass", OTHER),
]

GLOBALS = [
    ("f(x)", [CALL]),
    ("f(x, out=x)", [WITH_OUT]),
    ("f(x)\ng(f)", [CALL, OTHER]),
    ("def inner():\n    return f(x)", [CALL]),
    ("def inner():\n    return f", [OTHER]),
    ("g(x)", []),
]


def anything(*args, **kwargs):
    return 1


class Lookup:
    """A descriptor, as the wrappers are. Python 3.12 would inline a property, and move the caller's `f_lasti`."""

    def __get__(self, spy, kind):
        caller = sys._getframe(1)
        spy.uses.append(bytecode_of(caller.f_code).use_at(caller.f_lasti))
        return anything


class Spy:
    """Notes what each lookup of `f` is taken to be for."""

    f = Lookup()

    def __init__(self):
        self.uses = []


def function_with(body, **names):
    namespace = {"g": anything, **names}
    exec(f"def snippet(x):\n{textwrap.indent(body, '    ')}", namespace)
    return namespace["snippet"]


def short(value):
    return value[-40:] if isinstance(value, str) else None


@pytest.mark.parametrize(("body", "use"), LOOKUPS, ids=short)
def test_use_of_an_attribute(body, use):
    spy = Spy()
    snippet = function_with(body, m=spy)
    for _ in range(20):  # Python rewrites the instructions of code that runs often
        snippet(1)
    assert spy.uses == [use] * 20


@pytest.mark.parametrize(("body", "uses"), GLOBALS, ids=short)
def test_uses_of_a_global(body, uses):
    assert bytecode_of(function_with(body).__code__).uses_of("f") == uses
