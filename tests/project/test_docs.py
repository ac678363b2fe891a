"""The manual's links lead somewhere, its commands parse, and its examples run."""

import json
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
from markdown_it import MarkdownIt
from typer.main import get_command
from typer.testing import CliRunner

from engine import Engine
from engine.cli import hook
from engine.cli.commands import app
from tests.support.serving import serving, tiny_engine, tiny_folder, url

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
WALKED = ROOT / "README.md", ROOT / "docs/tutorial.md"  # their shell commands run too
DOCUMENTED_URL = "http://127.0.0.1:8090"


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text("utf-8"))


def blocks(page, *languages):
    return [token for token in tokens(page) if token.type == "fence" and token.info in languages]


def anchors(page):
    """As GitHub makes them from headings."""
    found = tokens(page)
    headings = (found[at + 1].content for at, token in enumerate(found) if token.type == "heading_open")
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    inline = (child for token in tokens(page) for child in token.children or ())
    targets = filter(None, (child.attrs.get("href") or child.attrs.get("src") for child in inline))
    return [target for target in targets if "://" not in target]


def commands(script):
    """Each simple command of a shell script as its words, with `forkscore` however it was started."""
    lexer = shlex.shlex(script.replace("\\\n", " "), posix=True, punctuation_chars="&|<>;\n")
    lexer.whitespace, lexer.whitespace_split, lexer.commenters = " \t", True, ""
    words, in_comment = [], False
    for word in [*lexer, "\n"]:
        in_comment = (in_comment or word.startswith("#")) and "\n" not in word
        if word and not word.strip("&|<>;\n"):
            yield ["forkscore", *words[3:]] if words[:3] == ["python", "-m", "engine"] else words
            words = []
        elif not in_comment:
            words.append(word)


@each(PAGES)
def test_links_lead_to_a_file_and_a_heading(page):
    def leads_somewhere(link):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        return target.exists() and (not anchor or anchor in anchors(target))

    assert [link for link in links(page) if not leads_somewhere(link)] == []


def test_the_index_lists_every_page():
    listed = {link.partition("#")[0] for link in links(ROOT / "docs/README.md")}
    assert {page.name for page in ROOT.glob("docs/*.md")} - listed == {"README.md"}


def test_commands_name_only_options_that_exist():
    group, parsed = get_command(app), set()
    for page in PAGES:
        for words in (words for block in blocks(page, "sh") for words in commands(block.content)):
            if words[:1] != ["forkscore"] or words[1].startswith("--"):
                continue
            name, *arguments = words[1:]
            if name == "hook":
                hook._parser().parse_args(arguments)
            else:
                command = group.commands[name]
                _, extra, _ = command.make_parser(command.context_class(command)).parse_args(arguments)
                assert extra == [], words
            parsed.add(name)
    assert parsed >= group.commands.keys() - {"mcp"}  # a host starts that one


@pytest.fixture
def server(monkeypatch, tmp_path):
    """A scratch folder with the examples, where any model is a tiny one. Returns a server's URL."""
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FORKSCORE_MODEL", str(tiny_folder()))
    with serving(tiny_engine()) as client:
        load = Engine.load

        def load_tiny(model=None, **options):
            return load(tiny_folder(), **options | {"device": "cpu", "dtype": "float32"})

        monkeypatch.setattr(Engine, "load", load_tiny)
        monkeypatch.setenv("TYPESAFE_BASE_URL", url(client))
        yield url(client)


def run_command(words):
    if words[:1] == ["curl"]:
        reply = subprocess.run([*words, "--fail", "--noproxy", "*"], capture_output=True, check=True)
        assert json.loads(reply.stdout)["answers"]
    elif words[:1] == ["forkscore"] and words[1] != "serve":
        result = CliRunner().invoke(app, words[1:], catch_exceptions=False)
        assert result.exit_code == (1 if words[1] == "doctor" else 0), result.output  # the weights are random


@pytest.mark.hub
@each([page for page in PAGES if page in WALKED or blocks(page, "python")])
def test_examples_run(page, server):
    namespace = {}
    for block in blocks(page, "python", *["sh"] if page in WALKED else []):
        source = block.content.replace(DOCUMENTED_URL, server)
        if block.info == "python":
            exec(compile("\n" * (block.map[0] + 1) + source, page, "exec"), namespace)
        else:
            for words in commands(source):
                run_command(words)
