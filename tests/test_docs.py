"""The examples in the README and the manual run as they stand."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.fixture
def run(tmp_path, monkeypatch):
    def run_blocks(blocks):
        monkeypatch.chdir(tmp_path)
        Path("example.py").write_text("\n".join(blocks), encoding="utf-8")
        return runpy.run_path("example.py")

    return run_blocks


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.S)


@pytest.mark.parametrize(
    "page",
    [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if examples(page)],
    ids=lambda page: page.stem,
)
def test_page(page, run):
    assert any(not name.startswith("__") for name in run(examples(page)))
