"""A learning-rate schedule that suits short runs."""

import optax


def warmup_then_decay(peak: float, steps: int, warmup: float = 0.05) -> optax.Schedule:
    """A learning rate that rises linearly to `peak` over the first `warmup` of `steps`, then falls to 0.

    >>> schedule = warmup_then_decay(1.0, steps=100, warmup=0.2)
    >>> [round(float(schedule(step)), 2) for step in (9, 20, 60, 100)]
    [0.5, 1.0, 0.5, 0.0]
    """
    rising = max(1, round(warmup * steps))
    up = optax.linear_schedule(peak / rising, peak, max(1, rising - 1))
    return optax.join_schedules([up, optax.linear_schedule(peak, 0.0, max(1, steps - rising))], [rising])
