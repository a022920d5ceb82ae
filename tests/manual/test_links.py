"""Every link to a file or a heading leads somewhere, in the manual and in the code."""

import re
import subprocess

import pytest
from pages import FENCED, PAGES, ROOT, name_of


def anchors_of(page):
    """As GitHub makes them."""
    prose = FENCED.sub("", page.read_text())
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    anchors = {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}
    return anchors | set(re.findall(r'<a name="(.*?)"', prose))


def leads_somewhere(path, anchor):
    return path.exists() and (not anchor or anchor in anchors_of(path))


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_the_links_of_a_page(page):
    links = re.findall(r"\]\((?!https?://)([^)#]*)#?([^)]*)\)", FENCED.sub("", page.read_text()))
    assert [link for link in links if not leads_somewhere(page.parent / (link[0] or page.name), link[1])] == []


def test_the_pages_that_other_files_name():
    search = ["git", "grep", "-IoE", r"docs/[a-z_-]+\.md(#[a-z0-9_-]+)?"]
    found = subprocess.run(search, cwd=ROOT, capture_output=True, text=True)
    if found.returncode != 0:
        pytest.skip("this copy is not a git checkout")
    mentions = [(line, *line.rpartition(":")[2].partition("#")) for line in found.stdout.splitlines()]
    assert [line for line, path, _, anchor in mentions if not leads_somewhere(ROOT / path, anchor)] == []


def test_the_readme_links_to_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [name for name in map(name_of, PAGES) if name != "README.md" and f"]({name}" not in readme] == []
