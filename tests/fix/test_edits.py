"""The text of candidate edits. Nothing is run here."""

import contextlib
import textwrap

import pytest

from gradsafe_plugins.fix import inplace_edits, loop_edits, syntax
from gradsafe_plugins.fix.files import line_origins
from gradsafe_plugins.fix.syntax import MAX_SOURCE_BYTES, Change, NotTried, Source, Workspace
from gradsafe_plugins.fix.trial import BackwardCall, Expressions, Facts

IMPORTS = "import torch\nimport torch.nn.functional as F\n"


def edits(generate, text, *arguments, line=1):
    source = Source("a.py", (IMPORTS + text).encode())
    found = [edit for code in source.code_at(line + 2) for edit in generate(source, code, *arguments)]
    return [edit.render()["a.py"].decode()[len(IMPORTS) :] for edit in found]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("x += y  # why", "x = x + y  # why"),
        ("x /= a + b", "x = x / (a + b)"),
        ("x -= a - b", "x = x - (a - b)"),
        ("x += a * b", "x = x + a * b"),
        ("x *= a * b", "x = x * (a * b)"),
        ("x*=a if c else b", "x = x * (a if c else b)"),
        ("levels[i - 1] += up", "levels[i - 1] = levels[i - 1] + up"),
        ("a = 1; self.x **= 2; b = 2", "a = 1; self.x = self.x ** 2; b = 2"),
        ("x.mul_(2).add_(1)", "x = x.mul(2).add(1)"),
        ("y = x.relu_() + 1", "y = x.relu() + 1"),
        ("F.relu_(x)", "x = F.relu(x)"),
        ("torch.randn(3, out=noise)", "noise = torch.randn(3)"),
    ],
)
def test_out_of_place(before, after):
    assert edits(inplace_edits.out_of_place, before) == [after]


@pytest.mark.parametrize("text", ["x[:, 0] += 1", "x.data.mul_(2)", "x.copy_(y)", "f(x).add_(1)", "x[next(i)] += 1"])
def test_writes_that_have_no_out_of_place_form(text):
    assert edits(inplace_edits.out_of_place, text) == []


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("act = nn.ReLU(True)", "act = nn.ReLU(False)"),
        ("Block(8, inplace=flag)", "Block(8, inplace=False)"),
        ("y = F.elu(x, inplace=True)", "y = F.elu(x, inplace=False)"),
        ("F.elu(x, inplace=True)", "x = F.elu(x, inplace=False)"),
        ("F.relu(x, True)", "x = F.relu(x, False)"),
        ("layers.append(nn.ReLU(inplace=True))", "layers.append(nn.ReLU(inplace=False))"),
        ("layer.inplace = True", "layer.inplace = False"),
    ],
)
def test_inplace_flag(before, after):
    assert edits(inplace_edits.not_in_place, before, "ReLU")[-1] == after


@pytest.mark.parametrize(
    ("before", "line", "after"),
    [
        ("# why\nx[m] = 0\n", 2, "# why\nx = x.clone()\nx[m] = 0\n"),
        ("if c: x[m] = 0\n", 1, "if c: x = x.clone(); x[m] = 0\n"),
        ("if c:\n\tx.data.mul_(\n\t\t2)\n", 3, "if c:\n\tx = x.clone()\n\tx.data.mul_(\n\t\t2)\n"),
        ("outs[i][:, 0] = 1", 1, "outs[i] = outs[i].clone()\nouts[i][:, 0] = 1"),
    ],
)
def test_clone_before_the_write(before, line, after):
    assert edits(inplace_edits.clone_before, before, line=line)[0] == after


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("f()", "f(inputs=p)"),
        ("f(a)", "f(a, inputs=p)"),
        ("f(\n    a,  # why\n)", "f(\n    a, inputs=p,  # why\n)"),
        ("f(\n    a\n)", "f(\n    a, inputs=p\n)"),
    ],
)
def test_added_keyword_follows_the_layout(before, after):
    source = Source("a.py", before.encode())
    change = Change(source, source.code_at(1)[0].value, lambda call: syntax.with_keyword(call, "inputs", "p"))
    assert source.render([change]).decode() == after


@pytest.mark.parametrize(
    "template",
    [
        b"if a:\r\n\t%sx[0] = 1\r\n",
        b"if a:\r\t%sx[0] = 1\r",
        b"\xef\xbb\xbfif a:  # \xc3\xa9\n\t%sx[0] = 1\n",
        b"# coding: latin-1\nif '\xe9':\n\t%sx[0] = 1\n",
        b"# coding: shift_jis\nif '\x83\\':\n\t%sx[0] = 1\n",
        b"if a:\n\tb = 1\r\n\x0c\n\t%sx[0] = 1   \n\n\n",
        b"try:\n\tpass\nexcept E :\n\t%sx[0] = 1",
    ],
)
def test_every_other_byte_is_kept(template):
    before = template % b""
    source = Source("a.py", before)
    line = next(number for number, text in enumerate(before.splitlines(), 1) if b"x[0]" in text)
    (edit,) = inplace_edits.clone_before(source, source.code_at(line)[0])
    newline = before.splitlines(keepends=True)[0][len(before.splitlines()[0]) :]
    assert edit.render()["a.py"] == template % (b"x = x.clone()" + newline + b"\t")


@pytest.mark.parametrize(
    "data", [b"def f(:\n", b"x = '\xff'\n", b"#" * (MAX_SOURCE_BYTES + 1)], ids=lambda d: repr(d[:8])
)
def test_a_file_that_cannot_be_edited_is_named(data):
    with pytest.raises(NotTried, match=r"odd\.py"):
        Source("odd.py", data)


def rendered(generator, path):
    found = []
    with contextlib.suppress(NotTried):
        found += generator
    return [edit.render()[str(path)].decode() for edit in found]


def moves(tmp_path, text):
    text = textwrap.dedent(text)
    path = tmp_path.resolve() / "a.py"
    path.write_text(text)
    step, backward = (((str(path), text[: text.index(word)].count("\n") + 1),) for word in ("d.step", "g.backward"))
    call = BackwardCall(
        True, {0: Expressions(module="dis"), 1: Expressions(module="gen")}, reaches={0, 1}, last_before={1}
    )
    return rendered(loop_edits.move_step(Workspace(), Facts({backward: call}, {step: {0}}), step, backward), path)


def test_a_moved_step_takes_its_condition_comment_clear_and_scheduler(tmp_path):
    before = """\
        if train_d:
            loss_d.backward()
            # the critic
            opt_d.step()
            opt_d.zero_grad()
        schedule_d.step()
        opt_g.zero_grad()
        loss_g.backward()
        opt_g.step()
        """
    assert moves(tmp_path, before)[0] == textwrap.dedent("""\
        if train_d:
            loss_d.backward()
        opt_g.zero_grad()
        loss_g.backward(inputs=list(gen.parameters()))
        if train_d:
            # the critic
            opt_d.step()
            opt_d.zero_grad()
        schedule_d.step()
        opt_g.step()
        """)


@pytest.mark.parametrize(
    "text",
    [
        "for x in y:\n    opt_d.step()\n    if rare:\n        continue\n    loss_g.backward()\n",
        "def f():\n    opt_d.step()\n    if rare:\n        return\n    loss_g.backward()\n",
        "if turn:\n    f()\n    opt_d.step()\nturn = g()\nloss_g.backward()\n",
    ],
)
def test_a_step_stays_where_an_untried_path_could_lose_it(tmp_path, text):
    assert moves(tmp_path, text) == []


def test_inputs_leaves_out_frozen_parameters_and_joins_several_optimizers():
    names = {0: Expressions(module="a", has_frozen=True), 1: Expressions(module="b"), 2: Expressions(optimizer="c")}
    call = BackwardCall(True, names, reaches={0, 1, 2}, last_before={0, 1, 2})
    assert loop_edits.parameter_lists(call, {2}) == [
        "[*[p for p in a.parameters() if p.requires_grad], *b.parameters()]"
    ]


def test_lines_are_followed_through_insertions_changes_and_moves():
    origins = line_origins(b"a\nstep\nb\nc\nd += 1\ne\n", b"new\na\nb\nc\nstep\nd = d + 1\ne\n")
    assert origins == {2: 1, 3: 3, 4: 4, 5: 2, 6: 5, 7: 6}
