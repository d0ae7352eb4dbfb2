"""Which edits the source alone shows to be safe. Nothing is run here."""

import contextlib
import textwrap

import pytest

from gradsafe_plugins.fix import safe_edits
from gradsafe_plugins.fix.syntax import NotTried, Workspace
from gradsafe_plugins.fix.trial import Facts
from gradsafe_plugins.report.model import Finding, Frame, Site

IMPORTS = "import torch\nimport torch.nn.functional as F\n"
WITH = f"with {safe_edits.HOOKS}:"


@pytest.fixture
def edits(tmp_path, monkeypatch):
    """Return the edited texts. Comments mark the lines: `# writes`, `# saves`, `# calls` and `# backward`."""
    path = tmp_path.resolve() / "a.py"
    monkeypatch.chdir(tmp_path)

    def edits(kind, text, operation="MulBackward0", imports=IMPORTS, layer=(None, None)):
        text = imports + textwrap.dedent(text)
        path.write_text(text)

        def marked(word):
            lines = enumerate(text.splitlines(), 1)
            return [Frame(str(path), number, source=line.strip()) for number, line in lines if f"# {word}" in line]

        def sites(word):
            return [Site(**vars(it), stack=[*marked("calls"), it], operation=operation) for it in marked(word)]

        finding = Finding("saved-tensor-mutated", "error", "repaired", "", "", victims=sites("saves"))
        finding.culprit = next(iter(sites("writes")), None)
        if finding.culprit:
            finding.culprit.module, finding.culprit.module_class = layer
        finding.backward = next((Site(**vars(frame)) for frame in marked("backward")), None)
        facts = [] if kind is safe_edits.out_of_place else [Facts(imported=[str(path)])]
        found = []
        with contextlib.suppress(NotTried):
            found += kind(Workspace(), *facts, finding)
        return [edit.render()[str(path)].decode()[len(imports) :] for edit in found]

    return edits


def function(body):
    return "def f(self, x):\n" + textwrap.indent(body, "    ") + "\n"


@pytest.mark.parametrize(
    "before",
    [
        "h = x.relu()",
        "h = F.relu(self.fc(x))",
        "h = torch.tanh(x) * 2",
        "h = x.relu()\nz = self.fc(x)",
        "h = x.relu()\nz = h * h.shape[0]",
        "h = x.relu()\nif self.rare:\n    z = torch.exp(h.t())",
    ],
)
def test_a_new_tensor_that_nothing_else_holds_is_computed_out_of_place(edits, before):
    assert edits(safe_edits.out_of_place, function(f"{before}\nh += 1  # writes")) == [
        function(f"{before}\nh = h + 1  # writes")
    ]


@pytest.mark.parametrize(
    "body",
    [
        "x += 1",
        "h = self.fc(x)\nh += 1",
        "h = self.relu(x)\nh += 1",
        "h = self.net.relu(x)\nh += 1",
        "h = F.relu(x, self.inplace)\nh += 1",
        "h = F.relu(x, inplace=flag)\nh += 1",
        "h = F.dropout(x.relu())\nh += 1",
        "h = x.relu().contiguous()\nh += 1",
        "h = torch.exp(x, out=self.buffer)\nh += 1",
        "h = self.last = x.relu()\nh += 1",
        "h = x.relu()\nself.last = h\nh += 1",
        "h = x.relu()\nz = h.t()\nh += 1",
        "h = x.relu()\nz = h[0]\nh += 1",
        "h = x.relu()\nz = self.fc(h)\nh += 1",
        "h = x.relu()\nif self.rare:\n    h = x\nh += 1",
        "h = x.relu()\nh.register_hook(print)\nh += 1",
        "g = lambda: h\nh = x.relu()\nself.keep(g)\nh += 1",
        "global h\nh = x.relu()\nkeep()\nh += 1",
        "h = x.relu()\nfor _ in x:\n    kept.append(h)\n    h += 1",
        "h = x.relu()\nwith torch.no_grad():\n    h += 1",
        "h = x.relu()\nh += x",
        "h = x.relu()\nh.pow_(2)",
    ],
)
def test_no_other_write_is_taken_away(edits, body):
    assert edits(safe_edits.out_of_place, function(body + "  # writes")) == []


@pytest.mark.parametrize(
    ("before", "operation", "after"),
    [
        ("y = head(F.relu(x))", "ReluBackward0", "y = head(F.relu(x).clone())"),
        ("y = x.log_softmax(1)", "LogSoftmaxBackward0", "y = x.log_softmax(1).clone()"),
        ("y = x @ self.queue", "MmBackward0", "y = x @ self.queue.clone()"),
        ("y = F.linear(x, w)", "AddmmBackward0", "y = F.linear(x, w.clone())"),
        ("y = p[:, 0] * 2", "MulBackward0", "y = p[:, 0].clone() * 2"),
    ],
)
def test_a_clone_goes_on_a_result_or_on_what_an_operator_only_reads(edits, before, operation, after):
    assert edits(safe_edits.clones, f"{before}  # saves\n", operation)[0] == f"{after}  # saves\n"


def test_each_use_of_the_overwritten_tensor_is_cloned(edits):
    edited = edits(safe_edits.clones, "g = z.t() @ z  # saves\nz += 1  # writes\n", "MmBackward0")
    assert edited[0].startswith("g = z.t().clone() @ z.clone()")


@pytest.mark.parametrize(
    ("line", "operation"),
    [
        ("y = self.head(x)", "AddmmBackward0"),  # the layer, or a hook on it, may later write to its input
        ("y = self.relu(x)", "ReluBackward0"),
        ("y = F.relu(x, inplace=True)", "ReluBackward0"),
        ("y = x * weight", "MulBackward0"),  # either may later be a number
    ],
)
def test_no_clone_goes_where_the_source_leaves_a_doubt(edits, line, operation):
    assert edits(safe_edits.clones, f"{line}  # saves\n", operation) == []


def test_an_operand_is_not_cloned_before_a_call_that_may_write_to_it(edits):
    assert not any("a.clone()" in text for text in edits(safe_edits.clones, "y = a @ refresh()  # saves\n"))


def test_neighbours_share_a_block_that_says_why(edits):
    text = "a = 1\n# the heads\nb = f(x)  # saves\nc = g(x)  # saves\nx += 1  # writes\n"
    assert edits(safe_edits.hooks, text) == [
        "a = 1\n# the heads\n# Save copies for backward, since `x += 1` overwrites the originals before it runs.\n"
        f"{WITH}\n    b = f(x)  # saves\n    c = g(x)  # saves\nx += 1  # writes\n"
    ]


def test_the_comment_names_a_layer_of_torchs_that_writes_and_not_the_call_of_the_model(edits):
    layer = "model.3", "torch.nn.modules.dropout.Dropout"
    (text,) = edits(safe_edits.hooks, "y = model(x)  # saves # writes\n", layer=layer)
    assert "since `model.3` overwrites" in text


def test_a_block_never_stays_open_across_a_yield(edits):
    (edited,) = edits(safe_edits.hooks, "def parts(x):\n    yield f(x)  # saves\ny = sum(parts(x))  # calls\n")
    assert f"{WITH}\n    y = sum" in edited


@pytest.mark.parametrize("file", ["export.py", "tools/deploy/run.py"])
@pytest.mark.parametrize(
    "use",
    [
        "torch.jit.script(net)",
        "th.jit.script(net)",
        "from torch.jit import script",
        "from torch import nn, func",
        "torch.export.export(net)",
    ],
)
def test_a_model_that_some_script_may_trace_gets_its_block_outside(edits, write, file, use):
    write(file, use)
    for call in "y = forward(x)  # calls\ny.backward()  # backward\n", "forward(x).backward()  # calls # backward\n":
        (edited,) = edits(safe_edits.hooks, "def forward(x):\n    return f(x)  # saves\n" + call)
        assert f"{WITH}\n    {call[:9]}" in edited


@pytest.mark.parametrize(
    ("statement", "has_block"),
    [
        ("table[y] = x", False),
        ("table.data.mul_(0.9)", False),
        ("row = table[0]; row += 1", False),
        ("ctx.saved_tensors[2].zero_()", False),
        ("grad = grad.clone(); grad[x < 0] = 0", True),
        ("scaled = table * 2; scaled += 1", True),
    ],
)
def test_no_block_takes_the_update_that_a_backward_makes_to_a_saved_tensor(edits, statement, has_block):
    backward = f"def backward(ctx, grad):\n    x, y, table = ctx.saved_tensors\n    {statement}\n"
    assert bool(edits(safe_edits.hooks, backward + "y = f(x)  # saves\n")) == has_block


def test_torch_is_imported_beside_its_other_imports(edits):
    text = "os.environ['A'] = '1'\nfrom torch import nn\ny = f(x)  # saves\n"
    assert "'1'\nimport torch\nfrom torch import nn\n" in edits(safe_edits.hooks, text, imports="import os\n")[0]


def test_torch_is_never_imported_inside_a_function(edits):
    text = "def f(x):\n    x = torch.clamp(x)\n    return g(x)  # saves\n"
    assert edits(safe_edits.hooks, text, imports="from common import *\n")[0].startswith("import torch\ndef f(x):")
