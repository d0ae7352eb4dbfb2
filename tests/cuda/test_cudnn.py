"""cuDNN keeps an RNN's weights in one buffer, and has a BatchNorm of its own."""

import pytest
import torch
from loops import (
    Gan,
    assert_stops_before_a_wrong_step,
    checked,
    close,
    direct,
    identical,
    non_reentrant,
    outcomes,
    reentrant,
    rules,
)
from torch import nn

each_kind = pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
each_call = pytest.mark.parametrize("call", [direct, reentrant, non_reentrant])


class RecurrentCritic(nn.Module):
    def __init__(self, kind, flattens):
        super().__init__()
        self.rnn, self.head, self.flattens = kind(4, 6, num_layers=2), nn.Linear(6, 1), flattens

    def forward(self, x):
        if self.flattens:
            self.rnn.flatten_parameters()
        return self.head(self.rnn(x.view(4, 2, 4))[0])


def recurrent_gan(device, kind, call=direct, flattens=False):
    def judge(critic, fake):
        score = call(critic, fake)
        critic(fake.detach())  # if it flattens, the weights leave the buffer that the score saved
        return score

    return Gan(device=device, judge=judge).with_critic(RecurrentCritic(kind, flattens))


@each_kind
def test_the_rnn_runs_on_cudnn_with_its_weights_in_one_buffer(kind, device):
    rnn = RecurrentCritic(kind, False).to(device).rnn
    assert "Cudnn" in rnn(torch.ones(4, 2, 4, device=device))[0].grad_fn.name()
    assert len({weight.untyped_storage().data_ptr() for weight in rnn.parameters()}) == 1


@each_kind
@each_call
@pytest.mark.parametrize("flattens", [False, True])
def test_a_correct_rnn_is_untouched(flattens, call, kind, device):
    got, report = checked(recurrent_gan(device, kind, call, flattens).run, ("correct", 5))
    assert identical(got, recurrent_gan(device, kind, call, flattens).run(("correct", 5))) and rules(report) == []


@each_kind
@pytest.mark.parametrize("check_iters", [2, "all"])
@pytest.mark.parametrize("flattens", [False, True])
def test_an_early_step_on_an_rnn_is_repaired(flattens, check_iters, kind, device):
    got, report = checked(recurrent_gan(device, kind, direct, flattens).run, ("early_step", 5), check_iters=check_iters)
    assert close(got, recurrent_gan(device, kind).run(("correct", 5)))
    assert outcomes(report) == [("step-before-backward", "repaired")]


@each_kind
@pytest.mark.parametrize("call", [reentrant, non_reentrant])
@pytest.mark.parametrize("flattens", [False, True])
def test_an_early_step_on_a_checkpointed_rnn_is_stopped(flattens, call, kind, device):
    assert_stops_before_a_wrong_step(recurrent_gan(device, kind, call, flattens))


def convolutional_gan(device, loop, call):
    """Return the final weights and running statistics. The critic normalizes three batches in each iteration."""
    gan = Gan(device=device, judge=call)
    layers = (
        nn.Unflatten(1, (1, 2, 2)),
        nn.Conv2d(1, 4, 1),
        nn.BatchNorm2d(4),
        nn.ReLU(inplace=True),
        nn.Conv2d(4, 1, 2),
    )
    return [*gan.with_critic(nn.Sequential(*layers)).run((loop, 5)), *gan.critic.buffers()]


@each_call
def test_batch_norm_in_training_is_untouched(call, device):
    got, report = checked(convolutional_gan, device, "correct", call)
    assert identical(got, convolutional_gan(device, "correct", call)) and rules(report) == []


def test_an_early_step_on_batch_norm_is_repaired_and_its_statistics_are_kept(device):
    got, report = checked(convolutional_gan, device, "early_step", direct, check_iters=2)
    assert close(got, convolutional_gan(device, "correct", direct))
    assert outcomes(report) == [("step-before-backward", "repaired")]


def test_statistics_that_an_evaluation_saved_are_repaired(device):
    norm = nn.BatchNorm2d(4).to(device)
    x = torch.randn(8, 4, 3, 3, device=device, requires_grad=True)
    expected = torch.autograd.grad(norm.eval()(x).sin().sum(), [x, norm.weight])

    def faulty():
        y = norm.eval()(x)
        assert "Cudnn" in y.grad_fn.name()
        norm.train()(3 * x + 1)
        return torch.autograd.grad(y.sin().sum(), [x, norm.weight])

    got, report = checked(faulty)
    assert close(got, expected) and norm.running_mean.any()
    assert outcomes(report) == [("saved-tensor-mutated", "repaired")]
