"""The suites that time whole families of steps, and the page docs/steps.md.

A suite is a list of rows. A row has a `case`, and under `forward` and `training` the seconds of each way to
run it. A way is named "contender" or "contender: variant", and ours is "seqjax".
"""

# Each suite's optional packages, by name and as imported.
NEEDS = {
    "steps": {"equinox": "equinox", "dm-haiku": "haiku"},
    "matrix_states": {"jax-linear-attention": "jla", "onnxruntime": "onnxruntime"},
    "filters": {"dynamax": "dynamax", "hmmlearn": "hmmlearn", "statsmodels": "statsmodels"},
    "losses": {"pytorch-crf": "torchcrf", "torch": "torch", "optax": "optax"},
}
SUITES = (*NEEDS, *(f"{suite}_avx2" for suite in NEEDS))
MODES = ("forward", "training")
OURS = "seqjax"
TOLERANCE = 1e-3


def contender(way):
    return way.partition(":")[0]
