import multiprocessing
import os
import re

import pytest

import support.workers  # noqa: F401  # which has imported all that the examples' forks need
from support.local import ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]
EXAMPLES = {page.name: blocks for page in PAGES if (blocks := re.findall(r"(?s)```python\n(.*?)```", page.read_text()))}


@pytest.mark.parametrize("page", EXAMPLES)
def test_the_python_examples_run(page, tmp_path):
    def run():
        os.chdir(tmp_path)
        exec("\n".join(EXAMPLES[page]), {"__name__": "__main__"})

    process = multiprocessing.get_context("fork").Process(target=run)
    process.start()
    process.join()
    assert process.exitcode == 0


def test_every_link_leads_to_a_file_and_a_heading():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}

    links = [(page, link) for page in PAGES for link in re.findall(r"\]\(((?!http)[^)\s]+)\)", page.read_text())]
    assert len(links) > 50
    for page, link in links:
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{page.name}: {link}"
    for table in (ROOT / "README.md", ROOT / "docs/index.md"):
        linked = {table.parent / link for page, link in links if page == table}
        assert set(PAGES[2:]) - {table} <= linked
