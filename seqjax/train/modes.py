"""Training mode, but for the parts of a model that its user has put in evaluation mode."""

from collections.abc import Collection

from flax import nnx

SWITCHES = "deterministic", "use_running_average"  # what `Module.eval` sets to True


def frozen_switches(model: nnx.Module) -> list[str]:
    """The switches set to evaluation, such as `norm/use_running_average`. If all are, none is frozen."""
    switches = _switches(model)
    frozen = [name for name, (module, switch) in switches.items() if getattr(module, switch) is True]
    return [] if len(frozen) == len(switches) else frozen


def training_graph(model: nnx.Module, frozen: Collection[str]) -> nnx.GraphDef:
    """The graph of `model` in training mode, except for the `frozen` switches. `model` does not change."""
    model = nnx.clone(model)
    model.train()
    for name, (module, switch) in _switches(model).items():
        if name in frozen:
            setattr(module, switch, True)
    return nnx.graphdef(model)


def _switches(model: nnx.Module) -> dict[str, tuple[nnx.Module, str]]:
    return {
        "/".join(map(str, (*path, switch))): (module, switch)
        for path, module in nnx.iter_modules(model)
        for switch in SWITCHES
        if hasattr(module, switch)
    }
