"""seqjax and its peers. Each module's `jobs(problem, training)` gives its ways to run a problem, if any.

Every contender gets its input in the layout that it prefers, already on the device. Training returns the
outputs and the gradients of the parameters and the inputs, for a given cotangent.
"""

import importlib
import importlib.util

# name: (the module here, the package that it needs)
CONTENDERS = {
    "seqjax": ("ours", "seqjax"),
    "PyTorch": ("pytorch", "torch"),
    "onnxruntime": ("onnx_runtime", "onnxruntime"),
    "Flax": ("flax_rnn", "flax"),
    "Keras": ("keras_rnn", "keras"),
    "lax.scan": ("plain_scan", "jax"),
}


def installed(names=CONTENDERS):
    return {
        name: importlib.import_module(f"{__name__}.{CONTENDERS[name][0]}")
        for name in names
        if importlib.util.find_spec(CONTENDERS[name][1])
    }
