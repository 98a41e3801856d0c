"""What a CPU can check of the accelerators' back ends: lowering, interpreters, and the reasons to decline."""

import functools
import os
import pathlib
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from support import CELLS, assert_close, make_cell, noise

import seqjax
from seqjax.engine.backends import choice, pallas
from seqjax.engine.backends.pallas import tpu
from seqjax.engine.backends.pallas.gpu import call as gpu
from seqjax.engine.backends.xla import scan
from seqjax.engine.ir import ops

has_gpu_kernel = pytest.mark.skipif(jax.__version_info__ < gpu.OLDEST_JAX, reason="needs jax 0.11.2")
PLATFORMS = [pytest.param("cuda", marks=has_gpu_kernel), "tpu"]
MIXERS = "SLSTM", "MLSTM", "Mamba", "Mamba2", "GLA", "GatedDeltaNet", "RWKV7", "RGLRU"
KERNEL_CALL = {"cuda": "custom_call @mosaic_gpu", "tpu": "custom_call @tpu_custom_call"}


@pytest.fixture(autouse=True)
def as_on_a_cpu(on_cpu):
    with jax.default_matmul_precision(None):
        yield


@pytest.fixture
def pretend(monkeypatch):
    """Makes seqjax choose as it would on another device."""

    def as_on(platform, kind="NVIDIA H100 80GB HBM3", capability="9.0"):
        monkeypatch.setattr(choice, "default_platform", lambda: platform)
        monkeypatch.setattr(gpu, "device", lambda: gpu.Device(kind, capability))

    return as_on


def training(implementation, cell, xs, ragged=True):
    rows, steps = xs.shape[:2]
    options = {"lengths": np.arange(rows), "resets": noise(rows, steps) > 0} if ragged else {}

    def loss(cell, xs):
        _, ys = seqjax.bidirectional(cell, cell, None, xs, implementation=implementation, **options)
        return jnp.sin(ys).sum()

    return jax.value_and_grad(loss, (0, 1))(cell, xs)


def lowered(platform, fun, *args, dialect=None):
    return jax.jit(fun).trace(*args).lower(lowering_platforms=(platform,)).as_text(dialect)


def kernels_and_loops(platform, fun, *args):
    text = lowered(platform, fun, *args)
    return text.count(KERNEL_CALL[platform]), text.count("stablehlo.while")


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("name", CELLS)
def test_the_portable_loops_hold_only_the_recurrent_products(name, platform):
    fun = functools.partial(training, "xla")
    text = lowered(platform, fun, make_cell(name, 3, 5), noise(2, 3 * scan.UNROLL, 3), dialect="hlo")
    computations = dict(re.findall(r"^(\S+) {\n(.*?)^}", text, re.DOTALL | re.MULTILINE))

    def products(name):
        return computations[name].count(" dot(") + sum(
            map(products, re.findall(r"to_apply=([\w.]+)", computations[name]))
        )

    a_step = [products(body) / scan.UNROLL for body in re.findall(r"body=([\w.]+)", text)]
    assert a_step == [1 + (name == "reset-before-gru")] * 2


def every_cell():
    """Each public cell with every option on, and each wrapper, by the name of its class."""
    key, lstm = jax.random.key(0), make_cell("lstm", 3, 4)
    plain = (seqjax.RNNCell, seqjax.MGUCell, seqjax.MinGRUCell, seqjax.MinLSTMCell, seqjax.LRUCell)
    cells = [
        *(kind.init(key, 3, 4) for kind in plain),
        seqjax.GRUCell.init(key, 3, 4, layer_norm=True),
        seqjax.LSTMCell.init(key, 3, 5, projection_size=4, layer_norm=True, peepholes=True),
        seqjax.ConvLSTMCell.init(key, 3, 4, kernel_size=(3,)),
        seqjax.Checkpointed(lstm),
        *(getattr(seqjax, f"{name}Cell").init(key, 3, 4) for name in MIXERS),
    ]
    return {type(cell).__name__: cell for cell in cells}


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.long
def test_every_cell_lowers_forward_and_backward(platform, pretend):
    pretend(platform)
    cells = jax.eval_shape(every_cell)
    public = {name for name in seqjax.cells.__all__ if name.endswith("Cell")}
    assert cells.keys() >= public - {"LinearCell", "MatrixCell"}
    for name, cell in cells.items():
        xs = noise(2, 5, 6, 3) if name == "ConvLSTMCell" else noise(2, 5, 3)
        text = lowered(platform, functools.partial(training, None), cell, xs)
        assert "custom_call @seqjax" not in text and re.search("dot_general|convolution", text)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_the_noisy_wrappers_and_a_learned_carry_lower(platform, pretend):
    def loss(cell, key):
        rates = seqjax.Noise(key, input_dropout=0.1, recurrent_dropout=0.1, zoneout=0.1, drop_connect=0.1)
        return seqjax.stack([cell], None, noise(2, 5, 3), lengths=[5, 2], noise=rates)[1].sum()

    pretend(platform)
    cell = seqjax.LearnedCarry(make_cell("gru", 3, 4), noise(4))
    assert kernels_and_loops(platform, jax.grad(loss), cell, jax.random.key(0)) == (0, 2)


@pytest.mark.parametrize("platform", PLATFORMS)
@pytest.mark.parametrize("name", [*CELLS, "nnx.LSTMCell", "nnx.GRUCell"])
def test_a_gradient_lowers_to_two_kernels_and_no_loop(name, platform, pretend):
    pretend(platform)
    cell = make_cell(name, 3, 40) if name in CELLS else getattr(nnx, name[4:])(3, 40, rngs=nnx.Rngs(0))
    assert kernels_and_loops(platform, functools.partial(training, "fused"), cell, noise(5, 6, 3)) == (2, 0)


@pytest.mark.parametrize("platform", PLATFORMS)
def test_heads_lower_to_tracks_of_the_kernel(platform, pretend):
    pretend(platform)
    cell = jax.eval_shape(lambda: seqjax.SLSTMCell.init(jax.random.key(0), 3, 128, num_heads=4))
    assert kernels_and_loops(platform, functools.partial(training, "fused"), cell, noise(5, 6, 3)) == (2, 0)


@pytest.mark.parametrize("platform", PLATFORMS)
@pytest.mark.parametrize(
    ("rows", "units", "precision"), [(128, 512, None), (128, 512, "BF16_BF16_F32"), (37, 256, "highest")]
)
def test_the_widest_weights_fit_on_the_chip(rows, units, precision, platform, pretend):
    pretend(platform)
    cell = jax.eval_shape(lambda: seqjax.LSTMCell.init(jax.random.key(0), 3, units, precision=precision))
    fun = functools.partial(training, "fused", ragged=False)
    assert kernels_and_loops(platform, fun, cell, noise(rows, 6, 3)) == (2, 0)


@pytest.mark.parametrize("platform", PLATFORMS)
@pytest.mark.parametrize("x64", [False, True])
def test_the_kernels_lower_on_a_mesh_and_under_x64(x64, platform, pretend):
    pretend(platform)
    mesh = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:2])

    def outputs(cell, xs):
        return seqjax.scan(cell, None, xs, mask=xs[..., 0] > 0, implementation="fused")[1]

    args = make_cell("lstm", 3, 40), noise(4, 6, 3)
    with jax.enable_x64(x64), jax.set_mesh(mesh):
        fun = jax.value_and_grad(lambda *args: outputs(*args).sum())
        assert kernels_and_loops(platform, fun, *args) == (2, 0)


@pytest.mark.parametrize("platform", PLATFORMS)
def test_every_pointwise_operation_lowers(platform, pretend):
    def step(h, x):
        h = jax.nn.softplus(h) + jax.nn.elu(h) + jax.nn.gelu(h) + jnp.floor(h) * jnp.ceil(h) + jnp.sign(h)
        h = jnp.log(jnp.sqrt(h * h + 1)) * jax.lax.rsqrt(h**2) + jax.lax.clamp(-x, h, x) + h**x
        h = jnp.where((jnp.isfinite(h) & (h <= x) | ~(h == 2)) ^ (h >= 0), h, x)
        return h.astype(jnp.bfloat16).astype(jnp.float32), h

    pretend(platform)
    fun = jax.value_and_grad(lambda xs: seqjax.scan(step, xs[:, 0], xs, implementation="fused")[1].sum())
    assert kernels_and_loops(platform, fun, noise(2, 3, 1000)) == (2, 0)
    assert pallas.POINTWISE.keys() <= ops.PRIMITIVES


@pytest.mark.parametrize("name", ["expm1", "log1p", "floor"])
def test_the_functions_that_pallas_lacks(name):
    sizes = np.concatenate([np.geomspace(1e-30, 1e38, 500), np.linspace(0, 3, 1001), [np.inf, np.nan]])
    xs = np.concatenate([sizes, -sizes]).astype(np.float32)
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(xs.astype(np.float64)).astype(np.float32)
    np.testing.assert_allclose(pallas.POINTWISE[name](jnp.asarray(xs)), expected, rtol=6e-7)


def test_powers_of_either_sign():
    x, y = np.meshgrid(
        *np.float32([[-3, -1, -0.5, 0, 0.2, 1, 7, np.nan], [-3, -2, -0.5, 0, 1, 2, 2.5, np.nan]])
    )
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(pallas.POINTWISE["pow"](jnp.asarray(x), jnp.asarray(y)), x**y, rtol=2e-6)


@pytest.mark.parametrize("platform", PLATFORMS)
def test_the_kernels_match_lax_scan_in_the_interpreters(platform):
    script = pathlib.Path(__file__).with_name("interpreters.py")
    environment = os.environ | {"PJRT_NPROC": "32", "JAX_PLATFORMS": "cpu"}
    result = subprocess.run(
        [sys.executable, script, platform], env=environment, capture_output=True, text=True, timeout=600
    )
    assert result.returncode == 0, result.stdout[-200:] + result.stderr[-3000:]


def test_products_of_one_row_and_sums_of_products_are_one_exchange(monkeypatch, pretend):
    """Flax's `LSTMCell` has a matrix for each gate."""
    pretend("tpu")
    stages = []
    monkeypatch.setattr(
        tpu, "check", lambda loop, *_: stages.append(pallas.plan_recurrence(loop).plan.stages)
    )
    lowered("tpu", functools.partial(training, "fused"), nnx.LSTMCell(3, 7, rngs=nnx.Rngs(0)), noise(2, 3, 3))
    assert [(len(stage.row), len(stage.reads)) for (stage,) in stages[-2:]] == [(1, 4), (4, 1)]


def test_the_portable_loop_keeps_outputs_of_several_types_and_shapes():
    def step(state, x):
        count, h = state[0] + 1, jnp.tanh(state[1] + x)
        return (count, h), (count, h, (h > 0) & (count > 1), h.sum())

    def run(implementation):
        start = jnp.zeros(3, jnp.int32), noise(3, 2, 4)
        options = {"lengths": [5, 0, 2], "implementation": implementation}
        return seqjax.bidirectional(step, step, (start, start), noise(3, 5, 2, 4), **options)

    assert_close(run("xla"), run("scan"))


def explained(units, rows=8, steps=100, implementation=None):
    cell = jax.tree.map(jnp.zeros_like, jax.eval_shape(lambda: CELLS["lstm"](jax.random.key(0), 1, units)))
    return seqjax.explain(cell, None, jnp.zeros((rows, steps, 1)), implementation=implementation)


@has_gpu_kernel
def test_the_gpu_kernel_is_the_default_only_where_it_was_measured(pretend):
    pretend("cuda")
    assert explained(512, rows=128).startswith("fused")
    assert explained(512, rows=4096).startswith("xla: the cuda kernel has not been measured faster")
    assert explained(512, rows=4096, implementation="fused").startswith("fused")
    with jax.default_matmul_precision("highest"):
        assert [explained(units).split(":")[0] for units in (256, 288)] == ["fused", "xla"]
    pretend("cuda", kind="NVIDIA GH200 480GB")
    assert explained(64).startswith("xla: the cuda kernel has not been measured faster")
    pretend("cuda", kind="NVIDIA A100-SXM4-40GB", capability="8.0")
    assert explained(64).startswith("xla: the GPU kernel needs Hopper")


def test_the_tpu_kernel_is_never_the_default(pretend):
    pretend("tpu")
    assert explained(128).startswith("xla: the tpu kernel has not been measured faster")
    assert explained(128, implementation="fused").startswith("fused")


@has_gpu_kernel
@pytest.mark.parametrize(("platform", "copies", "kernels"), [("cuda", 2, 1), ("cuda", 999, 0), ("tpu", 2, 0)])
def test_the_default_is_chosen_again_for_the_real_device_and_batch(platform, copies, kernels, pretend):
    pretend("cuda")
    cell = make_cell("gru", 3, 5)
    fun = jax.vmap(lambda xs: seqjax.scan(lambda h, x: cell(h, x), jnp.zeros(5), xs))
    assert kernels_and_loops(platform, fun, noise(copies, 40, 3)) == (kernels, 1 - kernels)


def test_an_old_jax_is_named(pretend, monkeypatch):
    pretend("cuda")
    monkeypatch.setattr(jax, "__version_info__", (0, 10, 2))
    assert explained(64).startswith("xla: the GPU kernel needs jax 0.11.2 or newer")


@pytest.mark.parametrize("platform", PLATFORMS)
def test_reasons_to_decline(platform, pretend):
    def why_not(step):
        return seqjax.explain(step, noise(2, 6), noise(2, 3, 6), implementation="fused")

    pretend(platform)
    assert "weights of 2048 units do not fit" in explained(2048, implementation="fused")
    assert "no sum, maximum or minimum" in why_not(lambda h, x: (jax.nn.standardize(h + x), h))
    assert "reads its carry in other parts" in why_not(lambda h, x: (jnp.append(h[1:], x[0]), h))
    assert "the kernel has no `sin`" in why_not(lambda h, x: (jnp.sin(h + x), h))
    assert why_not(lambda h, x: (h + jax.nn.standardize(x), jnp.sin(h))).startswith("fused")


def test_a_run_on_the_cpu_does_not_import_pallas():
    code = (
        "import sys, jax, seqjax;"
        "seqjax.scan(lambda h, x: (h + x, h), 0.0, jax.numpy.ones(3));"
        "assert not [name for name in sys.modules if name.startswith('jax.experimental.pallas')]"
    )
    subprocess.run([sys.executable, "-c", code], env=os.environ | {"JAX_PLATFORMS": "cpu"}, check=True)
