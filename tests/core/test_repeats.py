"""Only a backward with exactly the known faults may skip the rules."""

from dataclasses import replace

import pytest

from gradsafe_plugins.loop.events import Backward, Read, Write
from gradsafe_plugins.source.places import here
from gradsafe_plugins.session.repeats import Repeats

KNOWN = Read(here(), 1, "float32[2]", Write("mul_", here()), stock_raises=True)


def backward_with(*reads):
    backward = Backward(here(), 2, identity="the loop's")
    backward.reads.extend(reads)
    return backward


@pytest.mark.parametrize(
    "reads",
    [
        [replace(KNOWN, loss="in doubt")],
        [KNOWN, replace(KNOWN, loss="in doubt")],
        [KNOWN, replace(KNOWN, write=None)],
        [replace(KNOWN, place=here())],
        [replace(KNOWN, write=Write("mul_", here()))],
        [replace(KNOWN, stock_raises=False)],
    ],
    ids=["refused", "one more is refused", "one is older than a step", "new victim", "new culprit", "silent"],
)
def test_anything_new_makes_it_no_repeat(reads):
    repeats = Repeats()
    assert [repeats.is_repeat(backward_with(KNOWN)) for _ in range(2)] == [False, True]
    assert not repeats.is_repeat(backward_with(*reads))
