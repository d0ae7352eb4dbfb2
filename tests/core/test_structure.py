"""Rules about the source that import-linter cannot express."""

import ast
import importlib
from pathlib import Path

import pytest

import gradsafe_plugins
from gradsafe_plugins.explanations import CATALOGUE
from gradsafe_plugins.rules import RULES
from gradsafe_plugins.rules.rule import Rule

PACKAGE = Path(gradsafe_plugins.__file__).parent
SOURCES = {path.relative_to(PACKAGE).as_posix(): path.read_text(encoding="utf-8") for path in PACKAGE.rglob("*.py")}

# Private names that are not torch's, and the part of the package that may use each.
NOT_TORCHS = {
    "_getframe": "",  # sys
    "_exit": ("fix/worker.py", "fix/containment/kernel.py", "job/verdict.py"),  # os
    "_current_frames": ("integrations/pytest/check.py", "loop/running.py"),  # sys
    **dict.fromkeys(["_bootstrap", "_popen"], "job/process.py"),  # multiprocessing
    "_target": ("job/process.py", "saved/hook_stack.py"),  # multiprocessing, threading
    "_replace": ("session/policy.py", "fix/search.py", "source/scopes.py", "source/graph_cuts.py"),  # NamedTuple
    "_actions": "cli/options.py",  # argparse
    "_batches_that_stepped": "integrations/lightning/",
    "_gradsafe_boot": "job/boot/",
    **dict.fromkeys(["_start", "_reporter"], "checker.py"),
    **dict.fromkeys(["_run_module_as_main", "_shutdown"], "job/launch.py"),  # runpy, threading
    **dict.fromkeys(["_models", "_optimizers"], "integrations/accelerate/"),
    "_clip_grad_norm_dtensor_aware": "integrations/accelerate/",  # Accelerator
    **dict.fromkeys(["_inner_count", "_accumulative_counts"], "integrations/mm/"),
    "_builtin_open": "fix/worker.py",  # tokenize
    "_instances": "report/console.py",  # tqdm
    "_train_loop": "integrations/mm/",
    "_recreate_cm": "integrations/driver.py",  # contextlib
    # Our own, used by their class or its neighbour.
    "_check_prepared": "integrations/accelerate/",
    "_unpack": "saved/other_hooks.py",
    "_values": "saved/copies.py",
}
_BY_NAME = ("getattr", "hasattr", "setattr", "delattr", "attrgetter", "methodcaller", "replace")


def is_private(name):
    return isinstance(name, str) and name.startswith("_") and not name.startswith("__")


def is_private_torch_path(path):
    return path.split(".")[0] == "torch" and any(map(is_private, path.split(".")))


def is_own(node):
    return isinstance(node, ast.Name) and node.id in ("self", "cls")


def strings_among(nodes):
    return [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]


def private_names_in(node):
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names if is_private_torch_path(alias.name)]
    if isinstance(node, ast.ImportFrom):
        paths = [f"{node.module}.{alias.name}" for alias in node.names]
        versions = ("torch.__version__", "gradsafe_plugins._torch.RELEASE")
        return [path for path in paths if is_private_torch_path(path) or path in versions]
    if isinstance(node, ast.Attribute):
        return [node.attr] if is_private(node.attr) and not is_own(node.value) else []
    if isinstance(node, ast.Call) and node.args and not is_own(node.args[0]):
        called = getattr(node.func, "id", None) or getattr(node.func, "attr", None)
        strings = strings_among(node.args[:2])
        if called in _BY_NAME:
            return [text for text in strings if is_private(text) and len(text) > 1]
        return [text for text in strings if is_private_torch_path(text)]
    return []


def reads_of_the_version(tree):
    """Other than to print it."""
    printed = {node.value for node in ast.walk(tree) if isinstance(node, ast.FormattedValue)}
    reads = [node for node in ast.walk(tree) if isinstance(node, ast.Attribute) and node.attr == "__version__"]
    return [node for node in reads if getattr(node.value, "id", None) == "torch" and node not in printed]


def private_uses(source):
    tree = ast.parse(source)
    uses = [(node.lineno, name) for node in ast.walk(tree) for name in private_names_in(node)]
    return uses + [(node.lineno, "torch.__version__") for node in reads_of_the_version(tree)]


def is_allowed(file, name):
    return file.startswith("_torch/") or (name in NOT_TORCHS and file.startswith(NOT_TORCHS[name]))


def test_private_torch_names_stay_in_one_package():
    uses = [(file, line, name) for file, source in SOURCES.items() for line, name in private_uses(source)]
    assert [f"{file}:{line} {name}" for file, line, name in uses if not is_allowed(file, name)] == []
    assert any(file.startswith("_torch/") for file, _, _ in uses)


@pytest.mark.parametrize(
    "source",
    [
        "import torch._dynamo",
        "from torch._C import Graph",
        "from torch import _VF",
        "from torch.utils._pytree import tree_map",
        "importlib.import_module('torch._dynamo')",
        "tensor._version",
        "self.tensor._base",
        "getattr(node, '_saved_self', None)",
        "hasattr(optimizer, '_patch_step_function')",
        "operator.attrgetter('_cdata')",
        "if torch.__version__ < '2': pass",
        "from gradsafe_plugins._torch import RELEASE",
    ],
)
def test_a_private_name_is_noticed(source):
    ((_, name),) = private_uses(source)
    assert not is_allowed("saved/tensors.py", name)


@pytest.mark.parametrize(
    "source",
    [
        "self._saves, cls._known, function.__code__",
        "getattr(self, '_saves')",
        "from gradsafe_plugins._torch import hooks",
        "print(f'torch {torch.__version__}')",
    ],
)
def test_own_names_are_not_taken_for_torchs(source):
    assert private_uses(source) == []


def test_no_package_imports_a_module_that_imports_it_back():
    """import-linter finds every other circle, but compares only siblings."""
    modules = {f"gradsafe_plugins/{file[:-3]}".replace("/__init__", "").replace("/", "."): file for file in SOURCES}
    imports = {module: set() for module in modules}
    for module, file in modules.items():
        for node in ast.walk(ast.parse(SOURCES[file])):
            if isinstance(node, ast.Import):
                imports[module].update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                paths = [f"{node.module}.{alias.name}" for alias in node.names]
                imports[module].update(path if path in modules else node.module for path in paths)
    for package in [module for module, file in modules.items() if file.endswith("__init__.py")]:
        reached = imports[package] & modules.keys()
        while more := {name for module in reached for name in imports[module] if name in modules} - reached:
            reached |= more
        assert package not in reached


def test_every_class_says_what_it_is_for():
    undocumented = [
        f"{file}:{node.lineno} {node.name}"
        for file, source in SOURCES.items()
        for node in ast.parse(source).body
        if isinstance(node, ast.ClassDef) and node.name != "_Thread" and not ast.get_docstring(node)
    ]
    assert undocumented == []


def test_every_explanation_has_its_rule():
    assert [rule.name for rule in RULES] == list(CATALOGUE)
    assert all(issubclass(rule, Rule) for rule in RULES)


def test_every_rule_has_its_explanation():
    modules = [
        importlib.import_module(f"gradsafe_plugins.rules.{path.stem}") for path in PACKAGE.glob("rules/[!_]*.py")
    ]
    classes = {value for module in modules for value in vars(module).values() if isinstance(value, type)}
    assert {kind for kind in classes if issubclass(kind, Rule)} == {Rule, *RULES}
