"""Makes expressions. Asking twice for the same one gives the same object, so shared work is found at once."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from seqjax.engine.ir import ops
from seqjax.engine.ir.nodes import (
    BOOL,
    INT32,
    Access,
    Apply,
    Buffer,
    Constant,
    Load,
    Node,
    Position,
    ancestors,
)

AnyNode = TypeVar("AnyNode", bound=Node)
COSTLY = 6  # instructions, from which a value is worth storing rather than computing twice


class Graph:
    def __init__(self) -> None:
        self._nodes: dict[tuple[Any, ...], Any] = {}

    def _node(self, kind: type[AnyNode], dtype: np.dtype, args: Sequence[Node], *fields: Any) -> AnyNode:
        key = kind, dtype, *args, *(map(repr, fields) if kind is Constant else fields)  # -0.0 is not 0.0
        if key not in self._nodes:
            own_cost = COSTLY if kind is Apply and fields[0] in ops.COSTLY else min(len(args), 1)
            cost = min(own_cost + sum(arg.cost for arg in set(args)), COSTLY)
            reads_memory = kind is Load or any(arg.reads_memory for arg in args)
            self._nodes[key] = kind(dtype, tuple(args), len(self._nodes), cost, reads_memory, *fields)
        return self._nodes[key]

    def constant(self, value: float, dtype: np.dtype) -> Constant:
        return self._node(Constant, dtype, (), float(dtype.type(value)) if dtype.kind == "f" else int(value))

    def position(self, access: Access) -> Position:
        return self._node(Position, INT32, (), access)

    def load(self, buffer: Buffer, access: Access, *offset: Node) -> Load:
        return self._node(Load, buffer.dtype, offset, buffer, access)

    def convert(self, node: Node, dtype: np.dtype) -> Node:
        if node.dtype == dtype:
            return node
        if dtype == BOOL:
            return self.apply("ne", node, 0)
        if isinstance(node, Constant) and (
            dtype.kind == "f" or (node.dtype.kind != "f" and 0 <= node.value < 2**31)
        ):
            return self.constant(node.value, dtype)
        return self._node(Apply, dtype, [node], "convert")

    def apply(self, op: str, *operands: Node | float) -> Node:
        """A pointwise operation. `select` takes a condition, the value where it holds, and the other."""
        dtype = next(operand.dtype for operand in reversed(operands) if isinstance(operand, Node))
        args = [
            operand if isinstance(operand, Node) else self.constant(operand, dtype) for operand in operands
        ]
        if op in ops.DECOMPOSITIONS:
            return ops.DECOMPOSITIONS[op](self.apply, *args)
        return self._simplified(op, args) or self._node(
            Apply, BOOL if op in ops.COMPARISONS else dtype, args, op
        )

    def _simplified(self, op: str, args: Sequence[Node]) -> Node | None:
        if op == "pow" and _is(args[1], 2):
            return self.apply("mul", args[0], args[0])
        if op not in ("add", "mul"):
            return None
        for arg, other in (args, args[::-1]):
            if _is(other, ops.IDENTITIES[op]):  # the gradient of slices is a sum of arrays padded with zeros
                return arg
        if op == "add" and args[0].dtype.kind == "f":
            # Fused here and nowhere later, so that a value has the same bits wherever it is computed.
            # The derivative of a maximum relies on that to find its argument.
            for product, addend in (args[::-1], args):
                if isinstance(product, Apply) and product.op == "mul":
                    return self.apply("fma", *product.args, addend)
        return None

    def substitute(self, root: Node, change: Callable[[Access], Access | None]) -> Node | None:
        """The expression with every access changed, or None if `change` gives None for one."""
        changed: dict[Node, Node] = {}
        for node in ancestors([root]):
            args = [changed[arg] for arg in node.args]
            if isinstance(node, Apply):
                changed[node] = self._node(Apply, node.dtype, args, node.op)
            elif isinstance(node, Load | Position):
                if (access := change(node.access)) is None:
                    return None
                if isinstance(node, Load):
                    changed[node] = self.load(node.buffer, access, *args)
                else:
                    changed[node] = self.position(access)
            else:
                changed[node] = node
        return changed[root]

    def view(self, root: Node, change: Callable[[Access], Access]) -> Node:
        """`substitute` for a change that always succeeds."""
        node = self.substitute(root, change)
        assert node is not None
        return node


def _is(node: Node, value: float) -> bool:
    return isinstance(node, Constant) and node.value == value
