"""Lists steps and jobs as text, for `explain` and the manual."""

import collections
import itertools
import string
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from seqjax.engine.internals import Atom, Equation, Literal, Var
from seqjax.engine.ir.nodes import (
    Access,
    Apply,
    Buffer,
    Carry,
    Constant,
    External,
    Load,
    Node,
    OuterSum,
    PlainSum,
    Position,
    Product,
    Store,
    Total,
    ancestors,
)
from seqjax.engine.loop.step import Step
from seqjax.engine.tracing import jaxprs

INDICES = string.ascii_lowercase[8:]
INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "lt": "<", "le": "<=", "eq": "==", "ne": "!="}
ASSIGNMENTS = {None: "=", "add": "+=", "mul": "*=", "max": "max=", "min": "min="}


def indented(lines: Iterable[str]) -> list[str]:
    return [f"  {line}" for line in lines]


class StepPrinter:
    """Gives a variable one name in all the listings that it makes."""

    def __init__(self) -> None:
        words = (itertools.product(string.ascii_lowercase, repeat=size) for size in itertools.count(1))
        fresh = map("".join, itertools.chain.from_iterable(words))
        self._names: dict[Var, str] = collections.defaultdict(lambda: next(fresh))

    def name(self, atom: Atom) -> str:
        return str(np.asarray(atom.val)) if isinstance(atom, Literal) else self._names[atom]

    def typed(self, atoms: Iterable[Atom]) -> str:
        return " ".join(f"{self.name(atom)}:{atom.aval.str_short(True)}" for atom in atoms)

    def equations(self, eqns: Iterable[Equation]) -> list[str]:
        return [
            f"{self.typed(e.outvars)} = {' '.join([e.primitive.name, *map(self.name, e.invars)])}"
            for e in eqns
        ]

    def inputs(self, step: Step) -> list[str]:
        return [f"{group} {self.typed(atoms)}" for group, atoms in step.inputs._asdict().items() if atoms]

    def outputs(self, step: Step) -> list[str]:
        groups = step.outputs._asdict().items()
        return [f"-> {group} {' '.join(map(self.name, atoms))}" for group, atoms in groups if atoms]

    def step(self, step: Step) -> list[str]:
        live, _ = jaxprs.needed(step.eqns, itertools.chain(*step.outputs))
        return [*self.inputs(step), *self.equations(live), *self.outputs(step)]


class JobPrinter:
    def __init__(self) -> None:
        self._numbers: dict[str, dict[Buffer, int]] = collections.defaultdict(dict)

    def name(self, buffer: Buffer) -> str:
        if isinstance(buffer, External):
            return f"{buffer.group}{buffer.index}"
        kind = "carry" if isinstance(buffer, Carry) else "t"
        return f"{kind}{self._numbers[kind].setdefault(buffer, len(self._numbers[kind]))}"

    def nest(self, stores: Sequence[Store], reloads: Mapping[Node, Load]) -> list[str]:
        """A value that is used twice gets a line and a name."""
        nodes = ancestors((root for store in stores for root in store.roots), reloads)
        uses = collections.Counter(arg for node in nodes if node not in reloads for arg in node.args)
        uses.update(store.value for store in stores)
        texts: dict[Node, str] = {}
        lines: list[str] = []
        for node in nodes:
            texts[node] = self._expression(reloads.get(node, node), texts)
            if uses[node] > 1 and node.args and node not in reloads:
                lines.append(f"v{len(lines)} = {texts[node]}")
                texts[node] = f"v{len(lines) - 1}"
        for store in stores:
            place = " + ".join([_affine(store.access), *(texts[root] for root in store.roots[1:])])
            assignment = ASSIGNMENTS["add" if store.offset else store.combine]
            lines.append(f"{self.name(store.target)}[{place}] {assignment} {texts[store.value]}")
        ranges = ", ".join(f"{index} < {size}" for index, size in zip(INDICES, stores[0].shape, strict=False))
        return [f"for {ranges}:", *indented(lines)] if ranges else lines

    def _expression(self, node: Node, texts: Mapping[Node, str]) -> str:
        args = [texts[arg] for arg in node.args]
        match node:
            case Constant():
                return f"{node.value:g}"
            case Position():
                return f"({_affine(node.access)})"
            case Load():
                return f"{self.name(node.buffer)}[{' + '.join([_affine(node.access), *args])}]"
            case Apply(op="fma"):
                return "({} * {} + {})".format(*args)
            case Apply(op="convert"):
                return f"{node.dtype}({args[0]})"
            case Apply() if node.op in INFIX:
                return f"({args[0]} {INFIX[node.op]} {args[1]})"
        assert isinstance(node, Apply)
        return f"{node.op}({', '.join(args)})"

    def product(self, product: Product) -> str:
        matrix = product.matrix
        weights = f"{self.name(matrix.buffer)}{'.T' if matrix.transposed else ''}"
        sizes = " x ".join(map(str, [*(batch.size for batch in product.batches), matrix.depth, matrix.width]))
        return f"{self.name(product.target)} = {self.name(product.left)} @ {weights}    ({sizes})"

    def total(self, index: int, total: Total) -> str:
        def text(term: object) -> str:
            match term:
                case PlainSum(buffer):
                    return self.name(buffer)
                case OuterSum(left, right):
                    return f"outer({self.name(left)}, {self.name(right)})"
            return "rows({1}, at={0})".format(*map(self.name, term))  # type: ignore[call-overload]

        return f"totals{index} += {' + '.join(map(text, total.terms))}"


def _affine(access: Access) -> str:
    pairs = zip(access.strides, INDICES, strict=False)
    terms = [index if stride == 1 else f"{stride}{index}" for stride, index in pairs if stride]
    return " + ".join([*terms, str(access.offset)] if access.offset or not terms else terms)
