"""The manual's examples run, and its links lead somewhere."""

import re
import shlex
from pathlib import Path

import pytest

from minillm.cli.options import parse, parsers

ROOT = Path(__file__).parents[2]
if not (ROOT / "docs").is_dir():
    pytest.skip("an installed package has no docs", allow_module_level=True)
PAGES = {path: path.read_text(encoding="utf-8") for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


def code_in(text, language):
    return "\n".join(
        block for kind, block in re.findall(r"^```(\w*)\n(.*?)^```", text, re.M | re.S) if kind == language
    )


def commands_in(text, language):
    return [shlex.split(line, comments=True) for line in re.findall(r"^minillm (.*)", code_in(text, language), re.M)]


def by_page(find, language):
    return [pytest.param(found, id=path.name) for path, text in PAGES.items() if (found := find(text, language))]


@pytest.mark.slow
@pytest.mark.parametrize("code", by_page(code_in, "python"))
def test_python_examples_run_in_order(code, folder):
    script = folder / "example.py"  # a real file, as `trace` and `check` quote their model's source
    script.write_text(code, encoding="utf-8")
    exec(compile(script.read_bytes(), script, "exec"), {"__name__": "__main__"})


@pytest.mark.slow
@pytest.mark.parametrize("commands", by_page(commands_in, "sh"))
def test_shell_examples_run_in_order(commands, cli):
    pytest.importorskip("matplotlib")
    for command in commands:
        done = cli(*command)
        assert done.status == 0, f"{command}: {done.err}"


@pytest.mark.parametrize("commands", by_page(commands_in, ""))
def test_examples_that_need_the_readers_own_files_are_well_formed(commands):
    for command in commands:
        assert parse(command).command == command[0]


def test_the_readme_quotes_a_real_test():
    quoted = code_in(PAGES[ROOT / "README.md"], "py")
    assert quoted and quoted in (ROOT / "spec/test_01_essentials.py").read_text(encoding="utf-8")


def test_the_command_line_page_names_every_option():
    commands = parsers()[1].values()
    options = {option for command in commands for option in re.findall(r"--[\w-]+", command.format_usage())}
    assert {option for option in options if f"`{option}" not in PAGES[ROOT / "docs/usage.md"]} == set()


def test_links_lead_to_files():
    links = [(path, link) for path, text in PAGES.items() for link in re.findall(r"]\((?!http|#)([^)#]+)", text)]
    assert links
    assert [link for path, link in links if not (path.parent / link).exists()] == []
