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
    pytest.param(kind, textwrap.dedent(text), id=f"{page.relative_to(ROOT).as_posix().removeprefix('docs/')}-{number}")
    for page in PAGES
    for number, (kind, text) in enumerate(re.findall(r"```(console|python)\n(.*?) *```", page.read_text(), re.DOTALL))
]


@pytest.mark.sampled(12)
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


def anchors(page):
    """Return the anchors that GitHub makes from a page's headings."""
    text = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere():
    broken = []
    for page in sorted({*PAGES, *ROOT.glob("*.md")}):
        for path, anchor in re.findall(r"\]\((?=[\w.#])([\w/.-]*)(?:#([\w-]+))?\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.relative_to(ROOT)}: {path}#{anchor}")
    assert broken == []


def test_the_readme_leads_to_every_page():
    readme = PAGES[0].read_text()
    assert [page for page in PAGES[1:] if f"({page.relative_to(ROOT).as_posix()})" not in readme] == []


def test_the_generated_tables_are_up_to_date():
    done = subprocess.run([sys.executable, ROOT / "scripts/reference", "--check"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_reference_names_the_whole_public_api():
    reference = "".join(page.read_text() for page in (ROOT / "docs/reference").glob("*.md"))
    assert [name for name in td.__all__ if not re.search(rf"`(td\.)?{name}\b", reference)] == []
