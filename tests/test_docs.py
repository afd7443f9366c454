"""Run the examples in the README and the manual. What they show as output must be in the real output, in order."""

import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import tensord as td
from tests.support.services import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
EXAMPLES = [
    pytest.param(kind, textwrap.dedent(text), id=f"{page.name}-{number}")
    for page in PAGES
    for number, (kind, text) in enumerate(re.findall(r"```(console|python)\n(.*?) *```", page.read_text(), re.DOTALL))
]


@pytest.mark.parametrize(("kind", "text"), EXAMPLES)
def test_an_example_gives_what_it_shows(kind, text, url, tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    text = text.replace("127.0.0.1:8470", url.removeprefix("http://"))
    env = {**os.environ, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    if kind == "python":
        command, shown = [sys.executable, "-c", text], re.findall(r"print\(.*\)  # (.*)", text)
        env["TENSORD_URL"] = url
    else:
        typed, *shown = text.replace("\\\n", "").splitlines()
        while typed.count("'") % 2:  # a quoted argument goes on over the next line
            typed += shown.pop(0)
        command = ["bash", "-o", "pipefail", "-c", typed.removeprefix("$ ")]
    done = subprocess.run(command, cwd=tmp_path, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert done.returncode == 0, done.stdout
    assert [line for line in done.stdout.splitlines() if line in shown] == shown, done.stdout


def test_the_first_pages_show_the_record_low_three_ways():
    first = [
        example.values[1] for example in EXAMPLES if example.id in ("README.md-0", "tutorial.md-0", "tutorial.md-1")
    ]
    assert [all(fact in text for fact in ("-7.1", "2013/12/07", "706")) for text in first] == [True] * 3


def test_every_link_leads_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\(([\w/.-]+)#?([\w-]*)\)", page.read_text()):
            headings = re.findall(r"^#+ (.*)", (page.parent / target).read_text(errors="replace"), re.MULTILINE)
            assert anchor in ["", *[heading.lower().replace(" ", "-") for heading in headings]], (page, target, anchor)


def test_the_readme_leads_to_every_page():
    assert [page for page in PAGES[1:] if f"({page.relative_to(ROOT).as_posix()})" not in PAGES[0].read_text()] == []


def test_the_reference_page_is_that_of_the_definitions():
    written = subprocess.run([sys.executable, ROOT / "scripts/reference"], capture_output=True, text=True, check=True)
    assert (ROOT / "docs/reference/ops.md").read_text() == written.stdout, (
        "run: scripts/reference > docs/reference/ops.md"
    )


def test_the_manual_names_the_whole_public_surface():
    page = "".join(page.read_text() for page in PAGES)
    assert [name for name in td.__all__ if not re.search(rf"`(td\.)?{name}\b", page)] == []
