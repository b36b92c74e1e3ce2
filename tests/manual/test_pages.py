"""What every page refers to exists: other pages, their headings, commands and flags."""

import re
import shlex

import pytest

from harness import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
CODE = re.compile(r"```.*?```", re.DOTALL)
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", CODE.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", it.lower()).replace(" ", "-") for it in headings}


@each_page
def test_links_lead_to_a_file_and_a_heading(page):
    def is_broken(file, anchor):
        target = page.parent / file if file else page
        return not target.exists() or (anchor and anchor not in anchors(target))

    links = re.findall(r"\]\((?!https://)([^#)]*)#?([^)]*)\)", CODE.sub("", page.read_text()))
    assert [link for link in links if is_broken(*link)] == []


def test_the_readme_leads_to_every_page():
    readme = (ROOT / "README.md").read_text()
    pages = [str(page.relative_to(ROOT)) for page in PAGES if page.name != "README.md"]
    assert [page for page in pages if f"]({page}" not in readme] == []


def test_the_commands_that_no_test_can_run_have_only_real_flags(home):
    blocks = (re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL) for page in PAGES)
    text = "".join(block for found in blocks for block in found)
    commands = re.findall(r"^nearmetal (.*?)(?: -- .*)?$", text, re.MULTILINE)
    assert commands
    for command in commands:
        # The arguments before --help are parsed, and nothing is done.
        home.run(*shlex.split(command, comments=True), "--help")


def test_comments_name_only_pages_that_exist():
    folders = ("charts", "crates", "guest", "scripts", "tests")
    kinds = ("", ".rs", ".py", ".yaml")
    files = (it for top in folders for it in (ROOT / top).rglob("*") if it.suffix in kinds)
    ours = [it for it in files if it.is_file() and "node_modules" not in it.parts]
    texts = (file.read_text(errors="replace") for file in ours)
    named = {page for text in texts for page in re.findall(r"\bdocs/[\w/-]+\.md", text)}
    assert named
    assert [page for page in named if not (ROOT / page).exists()] == []
