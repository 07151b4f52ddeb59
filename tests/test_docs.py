"""The manual names only pages, files, commands, flags and variables that exist."""

import importlib
import inspect
import re

import pytest
import typer

from freeride.cli import app
from freeride.worker.targets import BUILT_IN
from tests.helpers import ROOT

pytestmark = pytest.mark.lane("untimed")

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```.*?^```", re.DOTALL | re.MULTILINE)
SOURCE_PATH = re.compile(r"(?<![\w/.-])(?:freeride|native|bench|tests|examples|docs|\.ci)/[\w/.-]*[\w/]")
FLAG = re.compile(r"(?<![\w-])--[a-z][\w-]*")

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose_of(page):
    return BLOCK.sub("", page.read_text())


def inline_code_of(page):
    return re.findall(r"`([^`]+)`", prose_of(page))


def code_lines_of(page):
    blocks = "\n".join(BLOCK.findall(page.read_text()))
    lines = [line.partition(" # ")[0] for line in blocks.replace("\\\n", " ").splitlines()]
    return [*lines, *inline_code_of(page)]


def anchors_of(page):
    headings = re.findall(r"^#+ (.+)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.fixture(scope="module")
def command_flags():
    commands = typer.main.get_command(app).commands
    return {
        name: {"--help", *(flag for option in command.params for flag in (*option.opts, *option.secondary_opts))}
        for name, command in commands.items()
    }


@pytest.fixture(scope="module")
def task_flags():
    found = {}
    for name, target in BUILT_IN.items():
        module, function = target.split(":")
        parameters = inspect.signature(getattr(importlib.import_module(module), function)).parameters
        found[name] = {f"--{no}{parameter.replace('_', '-')}" for parameter in parameters for no in ("", "no-")}
    return found


@pytest.fixture(scope="module")
def source():
    files = [*ROOT.glob("freeride/**/*.py"), *ROOT.glob("native/**/*.c")]
    return "".join(file.read_text() for file in files)


@each_page
def test_links_resolve(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose_of(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors_of(target), link


def test_the_readme_links_to_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in PAGES[1:] if f"({page.relative_to(ROOT)}" not in readme] == []


@each_page
def test_source_paths_exist(page):
    paths = SOURCE_PATH.findall("\n".join(code_lines_of(page)))
    assert [path for path in paths if not (ROOT / path).exists()] == []


@each_page
def test_commands_exist_and_take_their_flags(page, command_flags, task_flags):
    for line in code_lines_of(page):
        for command, rest in re.findall(r"\bfreeride ([a-z][\w-]*)((?:(?!freeride ).)*)", line):
            assert command in command_flags, line
            known = set(command_flags[command])
            # The flags after `--`, or after a user's own function, belong to another program.
            ours = re.split(r" -- |\.py:", rest)[0]
            for word in ours.split():
                known |= task_flags.get(word, set())
            assert set(FLAG.findall(ours)) <= known, line


@each_page
def test_flags_that_stand_alone_exist(page, command_flags, task_flags):
    known = set().union(*command_flags.values(), *task_flags.values())
    ours = [code for code in inline_code_of(page) if code.split()[0] in (*command_flags, *task_flags)]
    ours += [code for code in inline_code_of(page) if code.startswith("--")]
    assert set(FLAG.findall(" ".join(ours))) - known == set()


@each_page
def test_variables_exist(page, source):
    names = set(re.findall(r"FREERIDE_[A-Z_]+", page.read_text()))
    assert [name for name in names if f'"{name}"' not in source] == []
