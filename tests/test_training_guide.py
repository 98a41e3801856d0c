"""The example in docs/training.md."""

import re
import runpy
from pathlib import Path


def test_the_example_runs(tmp_path, monkeypatch):
    guide = (Path(__file__).parents[1] / "docs/training.md").read_text(encoding="utf-8")
    (tmp_path / "example.py").write_text(re.search(r"```python\n(.*?)```", guide, re.S)[1])
    monkeypatch.chdir(tmp_path)
    assert runpy.run_path("example.py")["guess"].shape == (5,)
