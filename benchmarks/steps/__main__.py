"""Measures one suite: `python -m benchmarks.steps NAME FOLDER` writes FOLDER/NAME.json."""

import importlib.metadata
import importlib.util
import json
import os
import sys
from pathlib import Path

from benchmarks.steps import NEEDS, measuring, ways
from benchmarks.suites import ON_CPU, machine
from seqjax.engine.backends.cpu import host


def main(name, folder):
    suite = name.removesuffix("_avx2")
    if not ON_CPU or (name != suite and "avx512" not in host.available_targets()):
        return
    os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {ways.REREAD_FLAGS}"
    widest = folder / f"{suite}.json"
    earlier = json.loads(widest.read_text())["rows"] if name != suite and widest.exists() else []
    rows = measuring.rows(suite, {row["case"]: row for row in earlier})
    versions = {
        package: importlib.metadata.version(package) if importlib.util.find_spec(module) else None
        for package, module in NEEDS[suite].items()
    }
    result = {"machine": machine(["jax", "llvmlite"]), "isa": host.host_target().name, "versions": versions}
    (folder / f"{name}.json").write_text(json.dumps(result | {"rows": rows}))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
