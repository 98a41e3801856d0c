"""Seeded random steps on arrays of rank 0 to 3, with integers, look-ups, control flow and complex numbers."""

import math
import random
import string

import jax
import jax.numpy as jnp
from jax import lax

TABLE = 4096  # weights, from which each use takes a part
LARGEST = 1500  # elements of one value


@jax.custom_vjp
def clipped_gradient(a):
    return a


clipped_gradient.defvjp(lambda a: (a, None), lambda _, g: (jnp.clip(g, -0.5, 0.5),))


@jax.custom_gradient
def soft_step(a):
    return lax.stop_gradient(jnp.tanh(4 * a)), lambda g: g / (1 + a**2)


UNARY = [jnp.tanh, jax.nn.sigmoid, jax.nn.softplus, jnp.negative, jnp.sin, jnp.cos, lax.erf, jax.nn.relu]
UNARY += [clipped_gradient, soft_step, lambda a: jax.nn.gelu(a, approximate=False), lambda a: 0.9 * a]


class Drawer:
    """Applies random operations. Sizes come from a few, so that axes often line up as heads do."""

    def __init__(self, seed, sizes, table):
        self.rng, self.sizes, self.table = random.Random(seed), sizes, table

    def weights(self, *shape):
        start = self.rng.randrange(TABLE)
        return jnp.resize(jnp.roll(self.table, start), shape)

    def axis(self, a):
        """Seldom the first, which then stays independent."""
        return (
            self.rng.randrange(a.ndim)
            if self.rng.random() < 0.3
            else self.rng.randint(min(1, a.ndim - 1), a.ndim - 1)
        )

    def fitted(self, a, shape):
        """`a` in another shape, by sums, products, slices, pads and broadcasts."""
        while a.ndim > len(shape):
            a = a.mean(self.axis(a))
        while a.ndim < len(shape):
            a = jnp.expand_dims(a, self.rng.randint(min(1, a.ndim), a.ndim))
        for axis, size in enumerate(shape):
            old, choice = a.shape[axis], self.rng.random()
            if old in (size, 1):
                continue
            if choice < 0.3:
                a = jnp.moveaxis(jnp.tensordot(a, self.weights(old, size) / old**0.5, (axis, 0)), -1, axis)
            elif choice < 0.6:
                a = a.mean(axis, keepdims=True)
            else:
                low = self.rng.randint(min(size - old, 0), max(size - old, 0))
                a = lax.pad(
                    a, 0.0, [(low, size - old - low, 0) if i == axis else (0, 0, 0) for i in range(a.ndim)]
                )
        return jnp.broadcast_to(a, shape)

    def unary(self, a, b, n):
        return self.rng.choice(UNARY)(a)

    def binary(self, a, b, n):
        b = self.fitted(b, a.shape)
        return self.rng.choice([lambda: a + b, lambda: a * jnp.tanh(b), lambda: jnp.where(b > 0.1, a, b)])()

    def scaled(self, a, b, n):
        return a * self.weights(*(size if self.rng.random() < 0.7 else 1 for size in a.shape))

    def contracted(self, a, b, n):
        """Any product of two operands: outer, inner, by head or of matrices, with weights or without."""
        left = string.ascii_lowercase[: a.ndim]
        sizes = dict(zip(left, a.shape, strict=True)) | {"z": self.rng.choice(self.sizes)}
        right = "".join(letter for letter in sizes if self.rng.random() < 0.6)[:3]
        out = [
            letter
            for letter in sizes
            if letter in left + right and self.rng.random() < (0.9 if letter in "az" else 0.5)
        ]
        if self.rng.random() < 0.2:
            self.rng.shuffle(out)
        shape = [sizes[letter] for letter in right]
        other = self.weights(*shape) if self.rng.random() < 0.5 else jnp.tanh(self.fitted(b, shape))
        summed = math.prod(
            size for letter, size in sizes.items() if letter in left + right and letter not in out[:3]
        )
        return jnp.einsum(f"{left},{right}->{''.join(out[:3])}", a, other) / summed**0.5

    def reduced(self, a, b, n):
        function = self.rng.choice([jnp.mean, jnp.max, jnp.min, jax.nn.logsumexp, jnp.var])
        axis = self.rng.choice([None, self.axis(a), self.axis(a), (0, -1) if a.ndim > 1 else 0])
        if function in (jnp.max, jnp.min):  # broadcasts would tie
            a = a + self.weights(*a.shape)
        return function(a, axis, keepdims=self.rng.random() < 0.3)

    def moved(self, a, b, n):
        axis = self.axis(a)
        moves = [
            lambda: a.transpose(self.rng.sample(range(a.ndim), a.ndim)),
            lambda: jnp.flip(a, axis),
            lambda: jnp.roll(a, self.rng.randint(1, 3), axis),
            lambda: lax.slice_in_dim(
                a, self.rng.randrange(a.shape[axis]), None, self.rng.randint(1, 3), axis
            ),
            lambda: lax.collapse(a, max(axis - 1, 0), axis + 1),
            lambda: a.reshape(-1, a.shape[0]),
            lambda: jnp.concatenate([a, self.fitted(b, a.shape)], axis),
            lambda: jnp.stack([a, jnp.tanh(a)], axis) if a.ndim < 3 else a,
            lambda: jnp.cumsum(a, axis) / a.shape[axis],
            lambda: jnp.tril(a) if a.ndim > 1 else a,
        ]
        return self.rng.choice(moves)()

    def looked_up(self, a, b, n):
        axis = self.axis(a)
        size, scores = a.shape[axis], b + self.weights(*b.shape)
        index = self.rng.choice([lambda: n, lambda: n % size, lambda: scores.argmax().astype(jnp.int32)])()
        lookups = [
            lambda: lax.dynamic_slice_in_dim(a, index, self.rng.randint(1, size), axis),
            lambda: jnp.take(a, index + jnp.arange(3), axis, mode="fill", fill_value=0.5),
            lambda: jnp.take_along_axis(a, (a + self.weights(*a.shape)).argmin(axis, keepdims=True), axis),
            lambda: a * jax.nn.one_hot(index, a.shape[-1]),
            lambda: a + self.weights(5, a.shape[-1])[index],
            lambda: a.at[index].add(1.0 + a[0]),
            lambda: a.ravel()[(index + jnp.arange(self.sizes[1]) ** 2) % a.size],
            lambda: a.at[index % len(a)].set(self.fitted(b, a.shape[1:])),
            lambda: lax.dynamic_update_index_in_dim(a, a.mean(axis), index, axis),
            lambda: jnp.sort(a + self.weights(*a.shape), axis) if size < 20 else a,
        ]
        return self.rng.choice(lookups)()

    def with_integers(self, a, b, n):
        m = (n * 5 + 3) // 2 % 7 - (n >> 1 & 3) + jnp.abs(n - 2).clip(1, 4) + (n.astype(jnp.uint8) * 200 > 99)
        return a * m / 8 + (lax.broadcasted_iota(jnp.int32, a.shape, self.axis(a)) < m)

    def controlled(self, a, b, n):
        w, b = self.weights(a.shape[-1], a.shape[-1]) / a.shape[-1], self.fitted(b, a.shape)
        flows = [
            lambda: lax.cond(n % 2 == 0, lambda: jnp.tanh(a @ w), lambda: a * b),
            lambda: lax.switch(n, [lambda: a, lambda: b * w[0], lambda: -a]),
            lambda: lax.fori_loop(0, 2, lambda i, a: jnp.tanh(a + b * i), a),
            lambda: lax.scan(lambda h, x: (0.5 * h + x,) * 2, b[0], a, reverse=True)[1] if len(a) < 6 else a,
        ]
        return self.rng.choice(flows)()

    def in_complex(self, a, b, n):
        z = lax.complex(a, self.fitted(b, a.shape)) * jnp.exp(1j * (a + self.weights(*a.shape)))
        return self.rng.choice([jnp.real, jnp.imag, lambda z: jnp.abs(z + 5)])(z.conj() / (2 + 1j * a))

    def solved(self, a, b, n):
        size = self.rng.randint(1, 4)
        m, rhs = jnp.tanh(self.fitted(a, (size, size))), self.fitted(b, (size, 2))
        definite, pivoted = m @ m.T + jnp.eye(size), m / size + 2 * jnp.eye(size)[::-1]
        solves = [
            lambda: jax.scipy.linalg.cho_solve((jnp.linalg.cholesky(definite), True), rhs),
            lambda: jnp.linalg.solve(pivoted, rhs),
            lambda: jnp.linalg.slogdet(pivoted)[1] * rhs,
        ]
        return self.rng.choice(solves)()


OPERATIONS = [Drawer.unary, Drawer.binary, Drawer.scaled, Drawer.contracted, Drawer.reduced, Drawer.moved] * 4
OPERATIONS += [Drawer.looked_up, Drawer.contracted] * 3
OPERATIONS += [Drawer.with_integers, Drawer.controlled] * 2 + [Drawer.in_complex, Drawer.solved]


def random_sizes(rng):
    """The sizes of up to three axes, such as heads, keys and values."""
    while True:
        sizes = [
            rng.choice([1, 2, 3, 4, 6]),
            *(rng.choice([2, 3, 5, 8, 12, 16, 17, 24, 32, 40]) for _ in "kv"),
        ]
        if math.prod(sizes) <= LARGEST:
            return sizes


def random_shape(rng, sizes):
    heads, keys, values = sizes
    return rng.choice([(), (values,), (keys, values), (heads, keys), (heads, values), *[tuple(sizes)] * 4])


def random_step(seed, sizes, table, carry, x, context):
    """`carry` is `(floats, count)` and `x` is `(floats, token)`."""
    (state, count), (x, token), drawer = carry, x, Drawer(seed, sizes, table)
    rng, pool = drawer.rng, [context, x, *state]
    for _ in range(rng.randint(1, 5)):
        a, b = jnp.atleast_1d(rng.choice(pool[-3:])), rng.choice(pool)
        result = rng.choice(OPERATIONS)(drawer, a, b, rng.choice([count, token]))
        pool.append(result if result.size <= LARGEST and result.ndim <= 3 else a)
    state = [0.5 * leaf + jnp.tanh(drawer.fitted(rng.choice(pool[-2:]), leaf.shape)) for leaf in state]
    count = (count + token + (pool[-1].sum() > 0.123 if rng.random() < 0.2 else 1)) % 5
    return (state, count), (rng.choice([*pool[-3:], *state]), count)
