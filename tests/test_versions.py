"""A flax that cannot import on the installed jax is named at once."""

import importlib.metadata
import subprocess
import sys

import pytest

from seqjax.versions import check_versions


@pytest.mark.parametrize(
    ("jax", "flax", "needed"),
    [
        ("0.10.2", "0.12.8", None),
        ("0.11.0", "0.12.8", None),
        ("0.11.1", "0.12.8", "0.12.9"),
        ("0.11.1", "0.12.9", None),
        ("0.11.2", "0.12.8", "0.12.10"),
        ("0.11.2.dev20261001", "0.12.9", "0.12.10"),
        ("0.12.0.1", "0.12.9", "0.12.10"),
        ("0.12.1", "0.12.10", None),
    ],
)
def test_pairs(jax, flax, needed, monkeypatch):
    monkeypatch.setattr(importlib.metadata, "version", {"jax": jax, "flax": flax}.get)
    if needed is None:
        assert check_versions() is None
    else:
        with pytest.raises(ImportError, match=f'jax {jax} .* flax {flax} .* "flax>={needed}"'):
            check_versions()


def test_importing_seqjax_checks_the_installed_versions(tmp_path):
    for name, version in ("jax", "0.11.2"), ("flax", "0.12.8"):
        (folder := tmp_path / f"{name}-{version}.dist-info").mkdir()
        (folder / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    program = f"import sys; sys.path.insert(0, {str(tmp_path)!r}); import seqjax"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "ImportError: jax 0.11.2 needs flax 0.12.10" in result.stderr
