import pytest
import torch

from gradsafe_plugins.fix.comparison import Comparison, same_sample
from gradsafe_plugins.fix.measurements import digest, number_digest
from gradsafe_plugins.fix.trial import LOSSES, Series

VALUES = torch.randn(1100, 1000, generator=torch.Generator().manual_seed(0))  # more than one chunk


def changed_at(index, value):
    copy = VALUES.clone()
    copy[index] = value
    return copy


@pytest.mark.parametrize(
    "make",
    [
        lambda: VALUES * 1.001,
        lambda: VALUES.flip(0),
        lambda: VALUES.view(1000, 1100),
        lambda: changed_at((-1, -1), 5.0),
        lambda: changed_at((0, 0), float("nan")),
        lambda: None,
    ],
)
def test_digests_tell_tensors_apart(make):
    assert not same_sample([digest(make())], [digest(VALUES)])


def test_digests_overlook_rounding_and_layout():
    for twin in (VALUES * 3 / 3, VALUES.t().contiguous().t(), VALUES.to_sparse()):
        assert same_sample([digest(twin)], [digest(VALUES)])


def test_a_digest_draws_no_random_number_of_the_program():
    state = torch.get_rng_state()
    for tensor in (torch.ones(0), torch.tensor(True), torch.ones(2, dtype=torch.complex64)):
        assert digest(tensor).shape == tensor.shape
    assert torch.equal(state, torch.get_rng_state())


def test_losses_may_swap_places_but_each_counts_once():
    comparison = Comparison({LOSSES: [[number_digest(1.0)], [number_digest(2.0)]]})
    assert comparison.add(LOSSES, [number_digest(2.0)]) == ""
    assert comparison.add(LOSSES, [number_digest(2.0)]) == "a loss differs"


def test_a_missing_or_extra_step_is_a_difference():
    steps, sample = Series("gradient", "a step"), [number_digest(1.0)]
    comparison = Comparison({steps: [sample]})
    assert comparison.finish() == "a step occurs 0 times instead of 1"
    assert [comparison.add(steps, sample) for _ in range(2)] == ["", "a step occurs more often"]
