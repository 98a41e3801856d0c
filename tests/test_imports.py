"""Imports point one way, and cost nothing until they are needed."""

import ast
import importlib
import subprocess
import sys
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "seqjax"
LAYERS = [
    *("__main__", "tasks", "interop", "train", "data", "serving", "nn", "baselines", "heads", "decode"),
    *("testing", "flow", "fusion", "attention", "sequence", "cells", "engine", "extras"),
]
OPTIONAL = {"av", "rapidfuzz", "mido", "onnx", "safetensors", "torch", "keras", "onnxruntime", "jax2onnx"}
OPTIONAL |= {"pandas", "pyarrow"}


def layers_imported(path):
    """The names under `seqjax` that a file imports. The whole package counts as the layer below `tasks`."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{path} has a relative import"
            for alias in node.names:
                package, layer, *_ = f"{getattr(node, 'module', '')}.{alias.name}.".lstrip(".").split(".")
                if package == "seqjax":
                    yield layer if layer in LAYERS else "interop"


def test_imports_point_down():
    upward = [
        (str(path), imported)
        for path in PACKAGE.rglob("*.py")
        if (layer := path.relative_to(PACKAGE).parts[0].removesuffix(".py")) != "__init__"
        for imported in layers_imported(path)
        if LAYERS.index(imported) < LAYERS.index(layer)
    ]
    assert not upward


ENGINE_LAYERS = [
    *(
        "reports",
        "fixed_weights",
        "route",
        "outside",
        "primitive",
        "backends.choice",
        "backends.pallas",
        "backends.cpu",
    ),
    *("backends.xla", "ir", "loop", "reference", "tracing", "internals"),
]


def test_imports_point_down_within_the_engine():
    def rank(module):
        ranks = (
            i for i, layer in enumerate(ENGINE_LAYERS) if f"{module}.".startswith(f"seqjax.engine.{layer}.")
        )
        return next(ranks, None)

    upward, files = [], [path for path in PACKAGE.glob("engine/**/*.py") if path.name != "__init__.py"]
    for path in files:
        own = rank(".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts))
        assert own is not None, f"{path} is in no layer"
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("seqjax.engine"):
                imported = (f"{node.module}.{alias.name}" for alias in node.names)
                upward += [(path.name, name) for name in imported if rank(name) is None or rank(name) < own]
    assert files and not upward


def test_the_tasks_import_public_names_only():
    private = [
        (path.name, node.module, alias.name)
        for path in PACKAGE.glob("tasks/**/*.py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.ImportFrom)
        and node.module.startswith("seqjax")
        and "tasks" not in node.module
        for alias in node.names
        if alias.name not in getattr(importlib.import_module(node.module), "__all__", ())
    ]
    assert not private


@pytest.mark.parametrize(
    ("program", "unwanted"),
    [
        ("from seqjax.__main__ import main; main(['--help'])", {"jax", "numpy"}),
        ("import seqjax", {"jax"}),
        ("from seqjax import LSTMCell, data, decode, fuse, heads, scan", {"matplotlib"}),
    ],
    ids=["help", "package", "functions"],
)
def test_only_what_is_needed_is_loaded(program, unwanted):
    program = f"import atexit, sys; atexit.register(lambda: print(*sys.modules)); {program}"
    loaded = set(subprocess.check_output([sys.executable, "-c", program], text=True).splitlines()[-1].split())
    assert "seqjax" in loaded
    assert not loaded & (unwanted | OPTIONAL | {"flax", "llvmlite"})
