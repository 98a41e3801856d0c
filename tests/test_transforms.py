"""Every JAX transform gives on every implementation what it gives on a plain Python loop."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from support import add, assert_close, kernels_and_loops, make_cell, noise

import seqjax

STEPS = 3


def arguments():
    return make_cell("lstm", 2, 3), jnp.asarray(noise(4, STEPS, 2)), jnp.array([3, 0, 1, 2])


def scanned(implementation, cell, xs, lengths):
    carry, ys = seqjax.scan(cell, None, xs, lengths=lengths, reverse=True, implementation=implementation)
    return jnp.sin(ys).sum() + (carry.c**2).sum()


def unrolled(cell, xs, lengths):
    carry, total = cell.initial_carry(xs[:, 0]), 0
    for t in reversed(range(STEPS)):
        new, y = cell(carry, xs[:, t])
        carry = jax.tree.map(functools.partial(jnp.where, (t < lengths)[:, None]), new, carry)
        total += jnp.where((t < lengths)[:, None], jnp.sin(y), 0).sum()
    return total + (carry.c**2).sum()


def grad(f):
    return jax.value_and_grad(f, (0, 1))


def summed(f):
    return lambda *args: sum((a**2).sum() for a in jax.tree.leaves(f(*args)))


def mapped(f, *axes):
    """Maps over three versions of the arguments that have an axis."""

    def versions(a, axis):
        return a if axis is None else jnp.stack([a, a[::-1], jnp.roll(a, 1)], axis)

    def run(*args):
        stacked = [
            jax.tree.map(functools.partial(versions, axis=axis), a)
            for a, axis in zip(args, axes, strict=True)
        ]
        return jax.vmap(f, axes)(*stacked)

    return run


def inside_scan(f):
    return lambda cell, xs, n: jax.lax.scan(
        lambda c, x: (c + f(cell, x, n), None), 0.0, jnp.stack([xs, -xs])
    )[0]


TRANSFORMS = {
    "jit": lambda f: f,
    "grad": grad,
    "jvp": lambda f: lambda cell, xs, n: jax.jvp(lambda *a: f(*a, n), (cell, xs), (cell, xs)),
    "linearize": lambda f: lambda cell, xs, n: jax.linearize(lambda *a: f(*a, n), cell, xs)[1](cell, xs),
    "hessian by data": lambda f: jax.hessian(f, 1),
    "hessian by parameters": lambda f: lambda *args: jax.hessian(f)(*args).recurrent_weights,
    "jacrev of jacfwd": lambda f: jax.jacrev(jax.jacfwd(f, 1), 1),
    "grad of grad": lambda f: grad(summed(grad(f))),
    "vmap of grad, data": lambda f: mapped(grad(f), None, 1, 0),
    "vmap of grad, lengths": lambda f: mapped(grad(f), None, None, 1),
    "grad of vmap, data": lambda f: grad(summed(mapped(f, None, 0, None))),
    "vmap of grad, parameters": lambda f: mapped(grad(f), 0, None, None),
    "grad of vmap, parameters": lambda f: grad(summed(mapped(f, 0, 0, 0))),
    "vmap of vmap": lambda f: mapped(mapped(grad(f), 0, None, None), None, 0, 0),
    "grad of checkpoint": lambda f: grad(jax.checkpoint(f)),
    "grad of jit": lambda f: grad(jax.jit(f)),
    "grad of scan of checkpoint": lambda f: grad(inside_scan(jax.checkpoint(f))),
}


@functools.cache
def expected(name):
    return jax.jit(TRANSFORMS[name](unrolled))(*arguments())


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transform(name, implementation):
    compiled = (
        jax.jit(TRANSFORMS[name](functools.partial(scanned, implementation))).lower(*arguments()).compile()
    )
    assert_close(compiled(*arguments()), expected(name))
    if implementation == "fused" and "scan" not in name:
        assert " while(" not in compiled.as_text()


def test_linear_transpose(implementation):
    running_sum = lambda xs: seqjax.scan(add, 0.0, xs, lengths=3, implementation=implementation)[1]  # noqa: E731
    if implementation != "scan":  # JAX cannot transpose a `lax.scan` that has not been differentiated
        assert jax.linear_transpose(running_sum, jnp.ones(4))(jnp.ones(4))[0].tolist() == [3, 2, 1, 0]
    assert jax.vjp(running_sum, jnp.ones(4))[1](jnp.ones(4))[0].tolist() == [3, 2, 1, 0]


def test_eager_modes(implementation):
    f = grad(functools.partial(scanned, implementation))
    cell = make_cell("gru", 2, 13)  # of a size that nothing has traced yet
    with jax.checking_leaks():
        jax.grad(lambda cell: seqjax.scan(cell, None, noise(3, 2), implementation=implementation)[0].sum())(
            cell
        )
    for mode in (jax.disable_jit(), jax.debug_nans(True)):
        with mode:
            assert_close(f(*arguments()), expected("grad"))


def test_repeated_eager_calls_compile_nothing(implementation, compilations):
    (cell, xs, lengths), w = arguments(), jnp.asarray(noise(2, 2))
    model = seqjax.nn.GRU(2, 3, bidirectional=True, implementation=implementation, rngs=nnx.Rngs(0))

    def with_a_new_lambda(w):
        step = lambda h, x: (jax.nn.relu(h @ w + x), h)  # noqa: E731
        return seqjax.scan(step, xs[:, 0], xs, lengths=lengths, implementation=implementation)[1].sum()

    counts = []
    for w_now in [w, w + 1]:
        scanned(implementation, cell, xs, lengths), model(xs, lengths=lengths), with_a_new_lambda(w_now)
        (
            jax.grad(functools.partial(scanned, implementation))(cell, xs, lengths),
            jax.grad(with_a_new_lambda)(w_now),
        )
        counts.append(len(compilations))
    assert counts[0] > 0 and counts[1] == counts[0]


@pytest.mark.parametrize("implementation", ["scan", "xla", None])
def test_float64(implementation):
    with jax.enable_x64():
        cell, xs, lengths = arguments()
        args = *jax.tree.map(lambda a: a.astype(jnp.float64), (cell, xs)), lengths
        assert_close(
            jax.jit(grad(functools.partial(scanned, implementation)))(*args), grad(unrolled)(*args), 1e-13
        )
        carry, _ = seqjax.scan(
            add, jnp.float32(0), jnp.full(3, 0.1, jnp.float64), implementation=implementation
        )
        assert carry.item() == 0.1 + 0.1 + 0.1


def test_float32_stays_float32_when_64_bits_are_enabled(implementation):
    args = arguments()
    with jax.enable_x64():
        got = jax.jit(grad(functools.partial(scanned, implementation)))(*args)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(got)} == {"float32"}
    assert_close(got, expected("grad"))


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize("shape", ["4, 3, 2", "batch, time, 2"])
def test_export_holds_no_kernel(shape, implementation):
    cell, xs, lengths = jax.device_get(arguments())
    dims = jax.export.symbolic_shape(shape)
    types = jax.ShapeDtypeStruct(dims, xs.dtype), jax.ShapeDtypeStruct(dims[:1], lengths.dtype)
    f = jax.jit(lambda *args: jax.tree.leaves(grad(functools.partial(scanned, implementation))(cell, *args)))
    exported = jax.export.export(f, platforms=["cpu", "cuda", "tpu"])(*types)
    assert "custom_call @seqjax" not in exported.mlir_module()
    assert_close(exported.call(xs, lengths), expected("grad"))


def sharded(kind, shape=(2, 2)):
    mesh = jax.make_mesh(
        shape, ("data", "model")[: len(shape)], (kind,) * len(shape), devices=jax.devices("cpu")[:4]
    )
    specs = jax.P(), jax.P("data"), jax.P("data")
    return mesh, specs, jax.device_put(arguments(), tuple(NamedSharding(mesh, spec) for spec in specs))


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize(
    ("kind", "shape", "is_known"),
    [(AxisType.Auto, (4, 1), True), (AxisType.Auto, (2, 2), False), (AxisType.Explicit, (2, 2), True)],
)
def test_sharded_batch(kind, shape, is_known, implementation):
    (mesh, _, args), want = sharded(kind, shape), expected("grad")
    with jax.set_mesh(mesh):
        compiled = jax.jit(grad(functools.partial(scanned, implementation))).lower(*args).compile()
        assert_close(compiled(*args), want)
    assert "all-gather" not in compiled.as_text()
    assert compiled.as_text().count('target="seqjax_') == 2 * (is_known and implementation == "fused")


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize(("kind", "rows"), [(AxisType.Auto, 3), (AxisType.Explicit, 4)])
def test_a_sharded_batch_with_closed_over_weights_keeps_the_kernel(kind, rows):
    mesh, _, (_, xs, lengths) = sharded(kind, (4,))

    def loss(implementation, w, xs, lengths):
        xs = xs[:rows].swapaxes(0, 1)
        step = jax.checkpoint(lambda h, x, scale: (jax.nn.relu(h @ w + x * scale), jax.nn.softplus(h)))
        options = {"lengths": lengths[:rows], "resets": xs[..., 0] > 0, "start": 0, "context": xs[1]}
        carry, ys = seqjax.bidirectional(
            step, step, (xs[0], xs[2]), xs, time_major=True, implementation=implementation, **options
        )
        return jnp.sin(ys).sum() + (carry[0] * carry[1]).sum()

    w, fused = noise(2, 2), functools.partial(loss, "fused")
    want = jax.jit(grad(functools.partial(loss, "scan")))(w, *arguments()[1:])
    w = jax.device_put(w, NamedSharding(mesh, jax.P()))
    with jax.set_mesh(mesh):
        compiled = jax.jit(grad(fused)).lower(w, xs, lengths).compile()
        assert_close(compiled(w, xs, lengths), want)
    assert compiled.as_text().count('target="seqjax_') == 2
    assert_close(fused(w, xs, lengths), want[0])  # eagerly, and on the mesh that the arrays name


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize(("kind", "where"), [(AxisType.Auto, "weights"), (AxisType.Explicit, "carry")])
def test_a_sharded_batch_with_a_loop_that_the_kernel_never_sees(kind, where):
    mesh, _, (_, xs, _) = sharded(kind, (4,))

    def squared(place, w):
        return jax.lax.fori_loop(0, 1, lambda _, w: w * w, w) if place == where else w * w

    def loss(implementation, w, xs):
        def step(h, x):
            return (jnp.tanh(h @ squared("weights", w) + x),) * 2

        step.initial_carry = lambda x: x @ squared("carry", w)
        return seqjax.scan(step, None, xs, implementation=implementation)[0].sum()

    run = jax.jit(jax.grad(loss, 1), static_argnums=0)
    want = run("scan", w := noise(2, 2), arguments()[1])
    with jax.set_mesh(mesh):
        assert_close(run(None, jax.device_put(w, jax.P()), xs), want)


@pytest.mark.usefixtures("on_cpu")
def test_a_vmap_that_takes_the_axis_of_an_auto_mesh():
    mesh, (cell, xs, lengths) = sharded(AxisType.Auto, (2,))[0], arguments()
    each = jax.vmap(functools.partial(scanned, None, cell), spmd_axis_name="data")
    with jax.set_mesh(mesh):
        got = jax.jit(each)(np.reshape(xs, (2, 2, STEPS, 2)), np.reshape(lengths, (2, 2)))
    assert_close(np.sum(np.asarray(got)), expected("grad")[0])


@pytest.mark.usefixtures("on_cpu")
def test_sharded_weights_on_an_explicit_mesh_are_left_in_place():
    mesh, _, (_, xs, _) = sharded(AxisType.Explicit)
    w = jax.device_put(noise(2, 2), NamedSharding(mesh, jax.P(None, "model")))
    with jax.set_mesh(mesh):
        assert seqjax.explain(add, xs[:, 0], xs).startswith("fused")
        step = lambda h, x: (h + x, h @ w)  # noqa: E731
        assert "nothing but the batch axes" in seqjax.explain(step, xs[:, 0], xs)
        _, ys = seqjax.scan(step, xs[:, 0], xs, implementation="fused")
    assert jax.typeof(ys).sharding.spec == jax.P("data", None, "model")


@pytest.mark.usefixtures("on_cpu")
def test_two_directions_under_shard_map_share_one_copy_of_whole_inputs():
    mesh, cell = sharded(AxisType.Auto)[0], make_cell("lstm", 2, 3)

    @jax.shard_map(mesh=mesh, in_specs=jax.P("data"), out_specs=jax.P("data"))
    def outputs(lengths):
        return seqjax.bidirectional(cell, cell, None, noise(2, 5, 2), lengths=lengths)[1]

    assert "f32[2,5,2,2]" not in str(jax.make_jaxpr(outputs)(np.arange(4)))


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_shard_map(kind, check_vma, implementation):
    (mesh, specs, args), want = sharded(kind), expected("grad")

    @jax.shard_map(mesh=mesh, in_specs=specs, out_specs=jax.P(), check_vma=check_vma)
    def total(*args):
        return jax.lax.psum(scanned(implementation, *args), "data")

    with jax.set_mesh(mesh):
        assert_close(jax.jit(grad(total))(*args), want)
        assert len(kernels_and_loops(grad(total), *args)[0]) == 2 * (implementation == "fused")


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize("name", ["relu", "reset-before-gru"])
def test_shard_map_over_parameters_with_segments(name, implementation):
    mesh, _, _ = sharded(AxisType.Auto)
    cells, xs = (
        jax.tree.map(lambda *a: jnp.stack(a), *(make_cell(name, 2, 3, i) for i in (0, 1))),
        noise(4, STEPS, 2),
    )

    def loss(implementation, cell):
        options = {"segment_ids": np.tile([0, 0, 1], (4, 1)), "lengths": [3, 3, 1, 0]}
        return seqjax.bidirectional(cell, cell, None, xs, implementation=implementation, **options)[1].sum()

    each = jax.vmap(jax.value_and_grad(functools.partial(loss, implementation)))
    spread = jax.shard_map(each, mesh=mesh, in_specs=jax.P("model"), out_specs=jax.P("model"))
    assert_close(jax.jit(spread)(cells), jax.vmap(jax.value_and_grad(functools.partial(loss, "scan")))(cells))


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize(("mapped_outside", "shape"), [(False, (2, 2)), (True, (2, 2)), (True, (4,))])
def test_explicit_mesh_with_segments_and_a_carry_from_the_host(mapped_outside, shape, implementation):
    mesh, _, (cell, xs, lengths) = sharded(AxisType.Explicit, shape)
    ids, start = np.tile([0, 0, 1], (4, 1)), seqjax.LSTMState(noise(4, 3), noise(4, 3, seed=1))

    def run(implementation, cell, xs, lengths):
        scan = functools.partial(seqjax.scan, cell, implementation=implementation)
        if mapped_outside:
            return jax.vmap(lambda x, n: scan(None, x, lengths=n, segment_ids=ids[0]))(xs, lengths)
        return scan(start, xs, lengths=lengths, segment_ids=ids)

    want = run("scan", *arguments())
    with jax.set_mesh(mesh):
        assert_close(jax.jit(functools.partial(run, implementation))(cell, xs, lengths), want)


def test_vmap_over_no_parameters(implementation):
    cells = jax.tree.map(lambda a: jnp.zeros((0, *a.shape)), make_cell("gru", 2, 3))
    ys = jax.vmap(lambda cell: seqjax.scan(cell, None, noise(4, 2), implementation=implementation)[1])(cells)
    assert ys.shape == (0, 4, 3)
