"""The examples in the README and the manual run as they stand."""

import pytest
from support import ROOT, examples, run_script

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.stem)
def test_page(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert any(not name.startswith("__") for name in run_script(examples(page)))


def test_no_other_page_has_examples_that_this_file_skips():
    assert {page.stem for page in PAGES if examples(page, "py")} == {"tasks", "audio", "deployment"}


@pytest.mark.usefixtures("on_cpu")
def test_the_listings_of_the_architecture_are_the_printers(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    printed = run_script(examples("docs/architecture.md"))["text"]
    assert [*filter(None, examples("docs/architecture.md", "text").splitlines())] == printed.splitlines()
