"""Data parallelism: every device holds the whole state, and its own rows of each batch.

The step stays one program over the whole batch, which XLA partitions. So a loss that averages over real steps
counts those of all devices, and dropout draws what it would on one.
"""

import collections
import itertools
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AxisType, Mesh

from seqjax.train.arrays import from_arrays, to_arrays
from seqjax.train.hosts import Hosts

READ_AHEAD = 16  # processes compare this many batches at once, since doing so makes the devices wait


class OneDevice:
    """Leaves everything where it is."""

    hosts = Hosts()

    def compile(self, step: Callable[..., Any]) -> Callable[..., Any]:
        """`step` is `(state, carry, batch) -> (state, carry, outcome)`, and may overwrite the old state."""
        return jax.jit(step, donate_argnums=0)

    def spread(self, tree: Any) -> Any:
        """Puts a state where the step needs it."""
        return tree

    def collect(self, tree: Any) -> Any:
        """A copy of part of a state, on the default device."""
        return _copy(tree)

    def feed(self, read: Callable[[], Iterable[Any]]) -> Iterable[Any]:
        """The batches that `read` gives, as the step takes them."""
        return map(_own_copy, read())


class DataParallel(OneDevice):
    """Shares the rows among all devices of a mesh, whatever its axes and their types."""

    def __init__(self, mesh: Mesh, whole_batches: bool) -> None:
        if not isinstance(mesh, Mesh):
            raise TypeError(
                f"mesh must be a jax.sharding.Mesh, got {mesh!r}. "
                'Pass jax.make_mesh((jax.device_count(),), ("data",)).'
            )
        counts = collections.Counter(device.process_index for device in mesh.devices.flat)
        self.hosts = Hosts() if set(counts) == {jax.process_index()} else Hosts.all()
        if len(counts) != self.hosts.count or len(set(counts.values())) > 1:
            raise ValueError(
                f"A mesh over several processes needs equally many devices of all {jax.process_count()}, "
                f"got {dict(counts)} by process. Build it from jax.devices()."
            )
        devices = sorted(mesh.devices.flat, key=lambda device: device.process_index)
        self.mesh = Mesh(np.array(devices), ("rows",), axis_types=(AxisType.Auto,))
        self._whole, self._by_row = (jax.NamedSharding(self.mesh, spec) for spec in (jax.P(), jax.P("rows")))
        self._has_shares = self.hosts.count > 1 and not whole_batches

    def compile(self, step: Callable[..., Any]) -> Callable[..., Any]:
        compiled = jax.jit(step, donate_argnums=0, out_shardings=(self._whole, None, self._whole))
        on_cpu = self.mesh.devices[0].platform == "cpu"

        def on_mesh(*args: Any) -> Any:
            with jax.set_mesh(self.mesh):
                results = compiled(*args)
            # CPU devices share few threads, and queued steps could take those that a collective waits for.
            return jax.block_until_ready(results) if on_cpu else results

        return on_mesh

    def spread(self, tree: Any) -> Any:
        return jax.tree.map(lambda a: _placed(a, self._whole), self.collect(tree))

    def collect(self, tree: Any) -> Any:
        return from_arrays(to_arrays(tree), like=tree)

    def feed(self, read: Callable[[], Iterable[Any]]) -> Iterable[Any]:
        return map(self._divided, super().feed(read) if self.hosts.count == 1 else self._agreed(read))

    def _divided(self, batch: Any) -> Any:
        """Splits the leaves that have the commonest first axis. Any choice gives the same result."""
        rows = max((sizes := _first_axes(batch)), key=sizes.count, default=0)
        if self._has_shares and rows * self.hosts.count % self.mesh.size == 0:
            return _map_arrays(lambda a: _placed(a, self._by_row, self.hosts), batch)
        if self._has_shares:
            batch = _map_arrays(lambda a: multihost_utils.process_allgather(a, tiled=True), batch)
        is_even = rows % self.mesh.size == 0  # if not, `scan` still shares the rows, with empty ones added
        return _map_arrays(
            lambda a: _placed(a, self._by_row if is_even and len(a) == rows else self._whole), batch
        )

    def _agreed(self, read: Callable[[], Iterable[Any]]) -> Iterator[Any]:
        """Only batches that every process has in one shape, since any other step would wait for ever."""
        source = itertools.chain.from_iterable(start() for start in [read])  # `read` too may fail
        ahead: list[Any] = []

        def read_ahead() -> list[str]:
            ahead[:] = map(_own_copy, itertools.islice(source, READ_AHEAD))
            return [self._outline(batch) for batch in ahead]

        for done in itertools.count(0, READ_AHEAD):
            by_batch = itertools.zip_longest(*self.hosts.each(read_ahead), fillvalue="no more batches")
            for number, outlines in enumerate(by_batch, done + 1):
                self._check_alike(number, outlines)
            yield from ahead
            if len(ahead) < READ_AHEAD:
                return

    def _outline(self, batch: Any) -> str:
        """A batch's shapes, and a checksum of the values that must be the same in every process."""
        if self._has_shares and len(sizes := set(_first_axes(batch))) > 1:
            raise ValueError(
                f"Processes' batches are joined along the first axis, but it has sizes {sorted(sizes)}. "
                "Give every process the same batches, and pass whole_batches=True."
            )
        shared = [a for a in jax.tree.leaves(batch) if not (self._has_shares and np.ndim(a))]
        checksum = zlib.crc32(b"".join(a.tobytes() for a in to_arrays(shared).values()))
        named = jax.tree.leaves_with_path(batch)
        types = (f"{jax.tree_util.keystr(path)} {jax.typeof(leaf)}" for path, leaf in named)
        return f"{', '.join(types)} with checksum {checksum}"

    def _check_alike(self, number: int, outlines: tuple[str, ...]) -> None:
        rule = "as many batches, with the same shapes and scalars" if self._has_shares else "the same batches"
        fix = "Fill shares up with empty rows" if self._has_shares else "Give them the same data and seed"
        for index, outline in enumerate(outlines):
            if outline != outlines[0]:
                raise ValueError(
                    f"Every process must have {rule}, but at batch {number} process 0 has {outlines[0]}, "
                    f"and process {index} has {outline}. {fix}."
                )


@jax.jit
def _copy(tree: Any) -> Any:
    return jax.tree.map(jnp.copy, tree)


def _placed(array: Any, sharding: jax.NamedSharding, owners: Hosts | None = None) -> jax.Array:
    """Moves to each local device its part. With `owners`, `array` is this one's run of the rows."""
    if owners is None:
        return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)

    def own_rows(index: Any) -> Any:
        return array[index[0].start - start : index[0].stop - start]

    start, shape = owners.index * len(array), (owners.count * len(array), *array.shape[1:])
    return jax.make_array_from_callback(shape, sharding, own_rows)


def _first_axes(batch: Any) -> list[int]:
    return [len(a) for a in jax.tree.leaves(batch) if np.ndim(a)]


def _map_arrays(fun: Callable[[Any], Any], batch: Any) -> Any:
    return jax.tree.map(lambda a: fun(a) if np.ndim(a) else a, batch)


def _own_copy(batch: Any) -> Any:
    """A reader may fill the same arrays again for its next batch, while a step is still to read them."""
    return jax.tree.map(_own_leaf, batch)


def _own_leaf(leaf: Any) -> Any:
    """Also turns what other loaders give, such as PyTorch's tensors, into what `jit` takes."""
    if isinstance(leaf, Mapping):
        return _own_copy(dict(leaf))
    if hasattr(leaf, "__array__") and not isinstance(leaf, jax.Array):
        return np.asarray(leaf).copy()
    return leaf
