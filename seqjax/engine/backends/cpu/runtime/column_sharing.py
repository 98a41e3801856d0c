"""Shares the columns of each product among a team of threads, for batches too small to share by rows.

Every member then keeps its own share of the weights in its own cache. The leader runs the kernel and offers
the others their shares through a *board* in its scratch. It takes back any share that is still on offer when
it has done its own, so it never waits for a thread that has not started.
"""

import functools
from typing import TypeVar

from seqjax.engine.backends.cpu.llvm import BYTES, INT, Function, Module, Value
from seqjax.engine.backends.cpu.runtime.waiting import wait_while

Number = TypeVar("Number", int, Value)

# A product's routine and its arguments. The leader writes them, word by word, at the start of the board.
PRODUCT = (BYTES, INT, *[INT] * 4, *["float*", INT, INT] * 3)
LINE = 16  # words between the members' states, so that no two share a cache line or its neighbour
PRODUCT_LINES = -(-len(PRODUCT) // LINE)  # the states come after these
IDLE, OFFERED, TAKEN, DISMISSED = range(4)


def board_bytes(members: Number) -> Number:
    return (members + (PRODUCT_LINES - 1)) * (8 * LINE)


def open_board(board: Value, members: Value) -> None:
    with board.code.range(1, members) as member:
        _state(board, member).store_atomic(IDLE)


def dismiss(board: Value, members: Value) -> None:
    with board.code.range(1, members) as member:
        _state(board, member).store_atomic(DISMISSED)


def assist(board: Value, member: Value, members: Value) -> None:
    board.code.call("void", "seqjax_assist", board, member, members)


def multiply(
    board: Value, members: Value, routine: Value, backwards: int | Value, *arguments: int | Value
) -> None:
    """Runs a product's routine. Taking panels `backwards` every other time finds the last still in cache."""
    board.code.call("void", "seqjax_lead", board, members, routine, backwards, *arguments)


@functools.cache
def library() -> str:
    module = Module()
    with module.function("seqjax_share", BYTES, INT, INT) as code:
        _do_share(code, *code.parameters)
    with module.function("seqjax_lead", BYTES, INT, *PRODUCT) as code:
        board, members, *product = code.parameters
        for index, value in enumerate(product):
            _word(board, index, value.type).store(value)
        with code.range(1, members) as member:
            _state(board, member).store_atomic(OFFERED)
        code.call("void", "seqjax_share", board, 0, members)
        with code.range(1, members) as member:
            _take_if_offered(code, board, member, members)
            _wait_while(_state(board, member), TAKEN)
    with module.function("seqjax_assist", BYTES, INT, INT) as code:
        board, member, members = code.parameters
        with code.while_(lambda: _wait_while(_state(board, member), IDLE).differs(DISMISSED)):
            _take_if_offered(code, board, member, members)
    return str(module)


def _do_share(code: Function, board: Value, member: Value, members: Value) -> None:
    words = [_word(board, index, kind).load() for index, kind in enumerate(PRODUCT)]
    routine, backwards, rows, depth, panels, accumulate, *a, b, b_panel, b_depth, c, c_panel, c_row = words
    low, high = (panels * i // members for i in (member, member + 1))
    first, sign = backwards.differs(0).select(high - 1, low), backwards.differs(0).select(-1, 1)
    b_and_c = b + first * b_panel, sign * b_panel, b_depth, c + first * c_panel, sign * c_panel, c_row
    code.call("void", routine, rows, depth, high - low, accumulate, *a, *b_and_c)


def _take_if_offered(code: Function, board: Value, member: Value, members: Value) -> None:
    state = _state(board, member)
    with code.when(state.load_atomic().equals(OFFERED)), code.when(state.swap_if(OFFERED, TAKEN)):
        code.call("void", "seqjax_share", board, member, members)
        state.store_atomic(IDLE)


def _wait_while(state: Value, value: int) -> Value:
    """Returns the state after the wait."""
    wait_while(state.code, lambda: state.load_atomic().equals(value))
    return state.load_atomic()


def _word(board: Value, index: int | Value, kind: str = INT) -> Value:
    return (board.pointer_to(INT) + index).pointer_to(kind)


def _state(board: Value, member: Value) -> Value:
    return _word(board, (member + (PRODUCT_LINES - 1)) * LINE)
