"""A checkpoint that recomputes from overwritten values stops the checker, so the reference is made without it."""

import importlib.util
import inspect
import runpy
import textwrap

import pytest
import torch
from support import needs_torch2
from torch.utils.checkpoint import checkpoint

from gradsafe_plugins.cli.fix_result import present, present_check

PRELUDE = """\
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

torch.manual_seed(0)
gen = nn.Linear(4, 4)
dis = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Dropout(0.2), nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
REENTRANT = {} if torch.__version__.startswith("1.") else {"use_reentrant": True}
"""
OPTIMIZERS = "opt_g, opt_d = torch.optim.SGD(gen.parameters(), lr=0.3), torch.optim.SGD(dis.parameters(), lr=0.3)"
LOSSES = """\
fake = gen(x)
loss_d = (dis(fake.detach()) - x).pow(2).mean()
loss_g = {}.pow(2).mean()
"""
CLEAR = "opt_g.zero_grad()\nopt_d.zero_grad()\n"
EARLY_STEP = CLEAR + "loss_d.backward()\nopt_d.step()\nloss_g.backward()\nopt_g.step()"
IN_ORDER = CLEAR + "loss_g.backward()\nopt_d.zero_grad()\nloss_d.backward()\nopt_d.step()\nopt_g.step()"
WHOLE = "checkpoint(dis, fake, **REENTRANT)"
NOT_REENTRANT = "checkpoint(dis, fake, use_reentrant=False)"
WITH_STATISTICS = "dis[2] = nn.BatchNorm1d(4)"
CAN_DECORATE = inspect.signature(checkpoint).parameters["function"].default is None
ORIGIN = "the repaired run is one with checkpoints switched off"


def program(body, definitions=""):
    loop = textwrap.indent("x = torch.randn(8, 4)\n" + body, "    ")
    return f"{PRELUDE}{definitions}\n{OPTIMIZERS}\nfor it in range(9):\n{loop}\n"


def gan(score, updates=EARLY_STEP, definitions=""):
    return program(LOSSES.format(score) + updates, definitions)


def final_state(project, text):
    variables = runpy.run_path(str(project.write("final.py", text)))
    return torch.cat([it.flatten().float() for name in ("gen", "dis") for it in variables[name].state_dict().values()])


def assert_cured(project, faulty, correct):
    """No edit is safe, and each alternative ends as the correct program does, in stock PyTorch."""
    project.write("train.py", faulty)
    result = project.search()
    assert not result.reference.trial.checkpoints, project.story(result)
    assert result.alternatives and not result.safe and not result.stop, project.story(result)
    for fix in result.alternatives:
        edited = project.texts(fix)["train.py"]
        assert not fix.remaining and "no checkpoint begins to recompute" in fix.assumptions[0]
        assert torch.allclose(final_state(project, edited), final_state(project, correct), atol=1e-6), edited
    return result


@pytest.mark.parametrize(
    ("score", "definitions"),
    [
        pytest.param(WHOLE, WITH_STATISTICS, id="statistics are updated twice"),
        pytest.param("checkpoint_sequential(dis, 2, fake, **REENTRANT)", "", id="sequential"),
        pytest.param(
            "torch.utils.checkpoint.checkpoint(score, fake, scale=2, use_reentrant=False, preserve_rng_state=True)",
            "def score(t, scale):\n    return dis(t) * scale",
            id="keywords",
            marks=needs_torch2,
        ),
        pytest.param(
            "score(fake)",
            "@checkpoint(use_reentrant=False)\ndef score(t):\n    return dis(t)",
            id="decorator",
            marks=pytest.mark.skipif(not CAN_DECORATE, reason="this checkpoint is no decorator"),
        ),
        pytest.param(
            "checkpoint_wrapper(dis)(fake)",
            "from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper",
            id="torch has imported it by name",
            marks=needs_torch2,
        ),
        pytest.param(
            "(checkpoint(gen, x, **REENTRANT) + checkpoint(dis, fake, **REENTRANT))",
            "",
            id="no input needs gradient",
            marks=pytest.mark.filterwarnings("ignore:None of the inputs"),
        ),
    ],
)
def test_an_early_step_is_moved(project, score, definitions):
    assert_cured(project, gan(score, EARLY_STEP, definitions), gan(score, IN_ORDER, definitions))


def test_an_early_step_that_also_leaks(project):
    updates = "loss_d.backward()\nopt_d.step()\nopt_d.zero_grad()\nloss_g.backward()\nopt_g.step()\nopt_g.zero_grad()"
    result = assert_cured(project, gan(WHOLE, updates), gan(WHOLE, IN_ORDER))
    assert [(it.rule, it.outcome) for it in result.reference.findings] == [("step-before-backward", "stopped")]


def test_both_kinds_of_checkpoint_are_switched_off_in_transformers(project):
    if not importlib.util.find_spec("transformers"):
        pytest.skip("needs transformers")
    definitions = """\
from transformers import BertConfig, BertModel
sizes = dict(vocab_size=2, hidden_size=4, num_hidden_layers=1, num_attention_heads=1, intermediate_size=4)
models = [BertModel(BertConfig(**sizes)) for _ in range(2)]
for model, is_reentrant in zip(models, [False, True]):
    model.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
dis = nn.ModuleList(model.encoder for model in models)
def score(t):
    return sum(encoder(t[None])[0].tanh() for encoder in dis)"""
    losses = "loss_d, loss_g = score(x.requires_grad_()).sum(), score(gen(x)).sum()\n"
    project.write("train.py", program(losses + EARLY_STEP, definitions))
    reference = project.search(runs=2).reference
    assert [finding.outcome for finding in reference.findings] == ["stopped"]
    assert [finding.outcome for finding in reference.first.report.findings] == ["repaired"]


def test_a_write_that_only_the_recomputation_suffers_from(project):
    forward = "loss = checkpoint(dis, gen(x), **REENTRANT).pow(2).mean()\n" + CLEAR
    write, steps = "with torch.no_grad():\n    dis[0].bias += 0.5\n", "opt_d.step()\nopt_g.step()"
    backward = "loss.backward()\n"
    assert_cured(project, program(forward + write + backward + steps), program(forward + backward + write + steps))


def test_another_fault_is_cured_along_with_the_early_step(project):
    faulty = gan(WHOLE).replace("fake = gen(x)", "fake = gen(x).tanh()\n    fake *= 2")
    assert_cured(project, faulty, gan(WHOLE, IN_ORDER).replace("gen(x)", "gen(x).tanh() * 2"))


@needs_torch2
def test_no_edit_is_offered_where_the_recomputation_draws_other_random_numbers(project):
    project.write("train.py", gan("checkpoint(dis, fake, use_reentrant=False, preserve_rng_state=False)"))
    result = project.search()
    assert (result.safe, result.alternatives, result.stop) == (None, [], None)
    assert "    no: gradsafe stopped it for a recomputation-differs finding" in project.progress


@needs_torch2
def test_the_output_names_the_reference_and_counts_what_checkpoints_save(project, capsys):
    project.write("train.py", gan(NOT_REENTRANT, IN_ORDER))
    saved = project.search().reference.first.saved_bytes
    project.write("train.py", gan("dis(fake)", IN_ORDER))
    assert project.search().reference.first.saved_bytes > saved
    project.write("train.py", gan(NOT_REENTRANT))
    result = project.search()
    assert (result.reference.first.saved_bytes, result.alternatives[0].added_bytes) == (saved, 0)
    assert present(result) == 1
    words = capsys.readouterr().err
    assert ORIGIN in words and "--pick 1 fixes it" in words


COPIES = "with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda t: t): loss_g ="


@pytest.mark.parametrize(
    ("edited", "difference"),
    [
        (gan(WHOLE, IN_ORDER, WITH_STATISTICS), ""),
        (gan(WHOLE, EARLY_STEP, WITH_STATISTICS).replace("loss_g =", COPIES), "differs"),
        (gan(WHOLE, IN_ORDER, WITH_STATISTICS.replace("(4)", "(4, momentum=0.5)")), "running_mean of BatchNorm1d"),
    ],
    ids=["right", "right only without checkpoints", "other statistics"],
)
def test_check_judges_an_edit_both_ways(project, capsys, edited, difference):
    path = project.write("train.py", gan(WHOLE, EARLY_STEP, WITH_STATISTICS))
    result = project.search(check={str(path): (path.read_bytes(), edited.encode())})
    assert difference in result.difference and present_check(result) == bool(difference), project.story(result)
    assert ORIGIN in capsys.readouterr().err
