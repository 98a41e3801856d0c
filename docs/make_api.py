"""Writes `api.md` from the docstrings. Run it after changing a public name: python docs/make_api.py"""

import ast
import dataclasses
import importlib
import inspect
import itertools
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

PACKAGES = "nn", "heads", "decode", "train", "data", "baselines", "interop", "testing"
MODULES = ["seqjax", *(f"seqjax.{name}" for name in PACKAGES)]
INTRODUCTION = """# API

Each public name, with the start of its docstring. `help()` gives the rest: types, shapes, equations and
examples. A class may also have the methods of a base: `Recurrent`, `Head`, `LinearCell`, `MatrixCell`
or `Windowed`. `python docs/make_api.py` writes this page.
"""


def public(module_name: str) -> dict[str, Any]:
    module = importlib.import_module(module_name)
    values = {name: getattr(module, name) for name in sorted(module.__all__)}
    return {name: value for name, value in values.items() if not inspect.ismodule(value)}


def definition(value: Any) -> Any:
    """The source of a function or class, which unlike `inspect.signature` reads the same in every version."""
    return ast.parse(textwrap.dedent(inspect.getsource(value))).body[0]


def summary(value: Any) -> str:
    """The first paragraph of a docstring, or "" if there is none."""
    return " ".join((ast.get_docstring(definition(value)) or "").partition("\n\n")[0].split())


def parameters(value: Any) -> str:
    """Those of a function, of a class's constructor, or else the fields of a record."""
    if dataclasses.is_dataclass(value):
        fields = dataclasses.fields(value)
        by_place, by_name = (
            [field.name for field in fields if field.kw_only == flag] for flag in (False, True)
        )
        return ", ".join(by_place + ["*"] * bool(by_name) + by_name)
    if inspect.isclass(value):
        written = inspect.isfunction(value.__init__)
        return parameters(value.__init__) if written else ", ".join(getattr(value, "_fields", ()))
    arguments = definition(value).args
    arguments.args = [argument for argument in arguments.args if argument.arg not in ("self", "cls")]
    for node in ast.walk(arguments):
        if isinstance(node, ast.arg):
            node.annotation = None
    return ast.unparse(arguments)


def methods(cls: type, listed: list[Any]) -> dict[str, Any]:
    """The documented methods of a class, less those inherited from a class that is `listed` itself."""
    bases = itertools.takewhile(lambda base: base not in listed, cls.__mro__[1:])
    names = [name for base in (cls, *bases) if base.__module__.startswith("seqjax") for name in vars(base)]
    members = {name: getattr(cls, name, None) for name in names if name == "__call__" or name[0] != "_"}
    return {name: member for name, member in members.items() if inspect.isroutine(member) and member.__doc__}


def entries(values: dict[str, Any]) -> Iterator[str]:
    """A list item for each name, and below a class one for each method."""
    for name, value in values.items():
        if not callable(value):
            shown = f", a `{type(value).__name__}`" if isinstance(value, dict) else f" = `{value!r}`"
            yield f"- **`{name}`**{shown}"
            continue
        yield f"- **`{name}`** `({parameters(value)})`: {summary(value)}"
        if inspect.isclass(value):
            for member, method in methods(value, list(values.values())).items():
                yield f"  - `{member}({parameters(method)})`: {summary(method)}"


def page() -> str:
    lines = [INTRODUCTION]
    for module in MODULES:
        lines += [f"## {module}\n", f"{importlib.import_module(module).__doc__}".splitlines()[0] + "\n"]
        lines += [*entries(public(module)), ""]
    return "\n".join(lines)


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(page(), encoding="utf-8")
