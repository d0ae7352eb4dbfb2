"""The manual's commands run and print what it shows, its flags exist, and the repository's links resolve."""

import argparse
import dataclasses
import difflib
import os
import re
import shlex

import pytest
from manual.pages import FENCE, KITS, PAGES, ROOT, blocks_of, matches, read, rewritten
from manual.runner import FRAMEWORKS, run_page

from gradsafe_plugins import Settings
from gradsafe_plugins.cli import COMMANDS, _build_parser
from gradsafe_plugins.integrations.adapter import find_framework

FLAG = r"(?<![\w-])--[a-z][\w-]*"
OTHER_PROGRAMS_FLAGS = {"--config", "--config_file", "--lf", "--rounds", "--stock"}


@pytest.mark.parametrize("page", PAGES)
def test_a_page_shows_the_real_output(page):
    if page in KITS:
        for package in {module.partition(".")[0] for module in FRAMEWORKS}:
            if not find_framework(package):
                pytest.skip(f"{package} is not installed")
    difference = "\n".join(difflib.unified_diff(read(page).split("\n"), run_page(page).split("\n"), lineterm=""))
    assert not difference, f"{difference}\nIf this is right, run: PYTHONPATH=tests python -m manual {page}"


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("```sh\nls\n```\n", "nothing runs this block"),
        ("```python\n# unused.py\n```\n", "no command runs unused.py"),
        ("```python\n# examples/demo.py\nimport jax\n```\n", "does not have these lines"),
    ],
)
def test_a_block_that_is_not_checked_is_refused(text, complaint, write):
    with pytest.raises(AssertionError, match=complaint):
        run_page(write("page.md", text))


def test_wrong_output_and_a_hidden_failure_are_noticed(write):
    page = write("page.md", "```console\n$ echo real; false\nshown\n```\n")
    assert run_page(page) == "```console\n$ echo real; false\nreal\n$ echo $?\n1\n```\n"


@pytest.mark.parametrize(
    ("shown", "expected"),
    [
        (["...", "error: the ... is wrong", "...", "done in 1 s"], None),
        (["...", "error: a line is bad", "..."], ["...", "error: the line is wrong", "..."]),
        (["first", "error: a ..."], ["first", "error: the ...", "more", "done in 2.5 s"]),
    ],
)
def test_rewriting_keeps_what_was_left_out(shown, expected):
    real = ["first", "error: the line is wrong", "more", "done in 2.5 s"]
    assert matches(shown, real) == (expected is None)
    assert rewritten(shown, real) == (expected or shown)


def spans_in(page):
    return [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", FENCE.sub("", read(page)))]


@pytest.mark.parametrize("page", PAGES)
def test_the_commands_that_are_not_run_parse(page):
    lines = [line for block in blocks_of(read(page)) if block.is_excused for line in block.body.splitlines()]
    for line in [*lines, *spans_in(page)]:
        if found := re.search(r"(?:^|: |!)gradsafe (\w+ .*)", line):
            _build_parser(COMMANDS).parse_args(shlex.split(found[1], comments=True))


def test_the_manual_names_every_flag_and_setting_and_no_other_flag(pytestconfig):
    (commands,) = (each for each in _build_parser(COMMANDS)._actions if isinstance(each, argparse._SubParsersAction))
    actions = [action for parser in commands.choices.values() for action in parser._actions]
    flags = {flag for action in actions for flag in action.option_strings if flag.startswith("--")}
    flags |= {name for option in pytestconfig._parser.getgroup("gradsafe").options for name in option.names()}
    named = {flag for page in PAGES for span in spans_in(page) for flag in re.findall(FLAG, span)}
    assert named - OTHER_PROGRAMS_FLAGS == flags - {"--help"} | {"--version"}
    assert {field.name for field in dataclasses.fields(Settings)} <= set(spans_in("docs/settings.md"))


def files_ending_in(*endings):
    for folder, folders, names in os.walk(ROOT):
        folders[:] = [name for name in folders if not name.startswith(".") and name not in ("build", "shared")]
        yield from (ROOT / folder / name for name in names if name.endswith(endings))


def resolves(path, anchor):
    if not anchor or not path.exists():
        return path.exists()
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", read(path)), re.MULTILINE)
    return anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_every_link_and_anchor_resolves():
    broken = []
    for path in files_ending_in(".md"):
        prose = re.sub(r"`[^`]*`", "", FENCE.sub("", read(path)))
        # The explanations are the source of rules.md, so their links start there.
        page = ROOT / "docs/rules.md" if path.parent.name == "explanations" else path
        for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
            if not resolves(page.parent / target if target else page, anchor):
                broken.append(f"{path.relative_to(ROOT)}: {target}#{anchor}")
    assert broken == []


def test_every_page_that_the_code_names_exists():
    named = [
        (str(path.relative_to(ROOT)), page, anchor)
        for path in files_ending_in(".py", ".txt", ".toml", ".yaml", "Makefile")
        for page, anchor in re.findall(r"\b(docs/[\w-]+\.md)#?([\w-]*)", read(path))
    ]
    assert [(path, page, anchor) for path, page, anchor in named if not resolves(ROOT / page, anchor)] == []
