"""The API page is current, and complete."""

import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def api():
    return runpy.run_path(str(ROOT / "docs/make_api.py"))


def test_the_api_page_is_current(api):
    assert (ROOT / "docs/api.md").read_text(encoding="utf-8") == api["page"](), "Run: python docs/make_api.py"


def test_every_public_name_has_a_docstring(api):
    found = {f"{m}.{name}": value for m in api["MODULES"] for name, value in api["public"](m).items()}
    assert not [name for name, value in found.items() if callable(value) and not api["summary"](value)]
