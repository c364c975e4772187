"""What can be checked by reading: links, names and flags, also in examples that are not run."""

import ast
import importlib.util
import inspect
import json
import re
import shlex
import subprocess
import tomllib
from pathlib import Path

import click
import pytest
from manual_pages import NOT_RUN, PAGES, ROOT, RUNNABLE, commands, examples, prose

import rollpool as rp
from rollpool.cli import _rollpool

EXAMPLE_FILES = sorted(ROOT.glob("examples/*/*.py"))
EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
every_page = pytest.mark.parametrize("page", PAGES)


def anchors(path):
    headings = re.findall(r"^#+ (.*)", prose(path.name), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@every_page
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        path = PAGES[page].parent / target if target else PAGES[page]
        assert path.exists(), target
        assert not anchor or anchor in anchors(path), f"{target}#{anchor}"


def test_the_index_links_to_every_page():
    linked = re.findall(r"\(\w+/([\w-]+\.md)", prose("index.md"))
    assert {"README.md", "CHANGELOG.md", "index.md", *linked} == set(PAGES)


def test_every_extra_is_listed():
    section = prose("installing.md").split("\n## Extras")[1].split("\n## ")[0]
    listed = re.findall(r"^\| (`.*?) \|", section, re.MULTILINE)
    assert set(re.findall(r"[\w-]+", " ".join(listed))) == EXTRAS.keys()


def test_each_reason_not_to_run_an_example_is_still_needed():
    texts = [example.text for page in PAGES for example in examples(page)]
    assert [part for part in NOT_RUN if not any(part in text for text in texts)] == []


@every_page
def test_examples_parse_and_use_what_exists(page):
    checks = {"python": check_python, "sh": check_shell, "toml": tomllib.loads, "json": json.loads}
    for example in examples(page):
        assert example.language in (*RUNNABLE, "json", "yaml", "text"), example.text
        checks.get(example.language, str)(example.text)


@every_page
def test_names_in_the_text_exist(page):
    for code in re.findall(r"`([^`]+)`", prose(page)):
        for name in re.findall(
            r"\b(?:rp|rollpool\.(?:adapters|graders|tasksets|trainers))\.[\w.]*\w", code
        ):
            find(name)
        if re.match(r"rollpool [a-z]", code):
            command, words = subcommand(shlex.split(code)[1:])
            known = {
                flag for param in command.get_params(click.Context(command)) for flag in param.opts
            }
            assert {word for word in words if word.startswith("-")} <= known, code
        check_files(code)


@pytest.mark.parametrize("path", EXAMPLE_FILES, ids=lambda path: path.name)
def test_the_files_in_examples_use_what_exists(path):
    check_python(source := path.read_text())
    for command in commands(source.split('"""')[1]):
        if command.startswith(("rollpool ", "python ", "pip ")):
            check_shell(command)


def find(name):
    """None for what cannot be looked into: a field, or an adapter whose trainer is missing."""
    found, *steps = rp, *name.split(".")[1:]
    for step in steps:
        if inspect.ismodule(found) and not hasattr(found, step):
            spec = importlib.util.find_spec(f"{found.__name__}.{step}")
            assert spec is not None, name
            if found.__name__ == "rollpool.trainers" and step != steps[-1]:
                assert re.search(
                    rf"^(def|class) {steps[-1]}\b", Path(spec.origin).read_text(), re.M
                )
                return None
            found = importlib.import_module(spec.name)
        elif step in getattr(found, "model_fields", ()):
            return None
        else:
            found = getattr(found, step)
    return found


def check_python(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("rollpool"):
            for alias in node.names:
                find(f"{node.module}.{alias.name}")
        elif isinstance(node, ast.Attribute) and re.fullmatch(r"rp[\w.]+", ast.unparse(node)):
            find(ast.unparse(node))
        elif isinstance(node, ast.Call):
            name = re.sub(r"^pool\.", "rp.Pool.", ast.unparse(node.func))
            if re.fullmatch(r"rp\.[\w.]+", name):
                keywords = {keyword.arg: None for keyword in node.keywords if keyword.arg}
                inspect.signature(find(name)).bind_partial(**keywords)


def check_shell(line):
    subprocess.run(["bash", "-n", "-c", line], check=True)
    check_files(line)
    for extras in re.findall(r"(?:\.|rollpool)\[([\w,]+)\]", line):
        assert set(extras.split(",")) <= EXTRAS.keys()
    for part in line.split("&&"):
        program, *words = shlex.split(part.removesuffix("&"))
        if program == "make":
            assert f"\n{words[0]}:" in (ROOT / "Makefile").read_text()
        elif program == "rollpool":
            command, words = subcommand(words)
            _, extra, _ = command.make_parser(click.Context(command)).parse_args(words)
            assert not extra, line


def check_files(text):
    for path in re.findall(r"(?<![\w/])(?:\.ci|bench|deploy|examples|tests)/[\w./*-]+", text):
        assert list(ROOT.glob(path.rstrip("/."))), path


def subcommand(words):
    command = _rollpool.get_command(click.Context(_rollpool), words[0])
    assert command is not None, words[0]
    if not isinstance(command, click.Group):
        return command, words[1:]
    if words[1:] and words[1] in command.commands:
        return command.commands[words[1]], words[2:]
    return command.commands["sweep"], words[1:]
