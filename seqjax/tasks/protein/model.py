"""The models of `seqjax protein`: four ways to see a residue's neighbours."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from seqjax import baselines, nn
from seqjax.data import AMINO_ACIDS, STRUCTURES, Vocabulary, bucket_batches
from seqjax.tasks import exports
from seqjax.tasks.compiling import quick_jit
from seqjax.tasks.layers import recurrent

RESIDUES = Vocabulary(AMINO_ACIDS)  # any other letter is the unknown residue
REACH = 6  # how many later residues the window and the delayed network see
MOTIF = 7


class Network(nnx.Module):
    """Maps residues `[rows, time]` to logits. `kind` is "window", "forward", "delayed" or "bidirectional".

    With `motif_size`, the recurrent layers read that many features of each run of `MOTIF` residues. The run
    is centred in a bidirectional network, and ends at the present residue in the others.
    """

    def __init__(
        self,
        kind: str,
        *,
        cell: str,
        embedding_size: int,
        hidden_size: int,
        dropout: float,
        motif_size: int = 0,
        num_layers: int = 1,
        rngs: nnx.Rngs,
    ) -> None:
        self.kind = kind
        self.embedding = nnx.Embed(
            len(RESIDUES), embedding_size, embedding_init=nnx.initializers.normal(0.3), rngs=rngs
        )
        future = MOTIF // 2 if kind == "bidirectional" else 0
        self.motifs = (
            nn.WindowNetwork(embedding_size, motif_size, past=MOTIF - 1 - future, future=future, rngs=rngs)
            if motif_size
            else None
        )
        layers: dict[str, Any] = {"num_layers": num_layers, "dropout": dropout} if num_layers > 1 else {}
        self.body: Any = (
            nn.WindowNetwork(embedding_size, hidden_size, past=REACH, future=REACH, rngs=rngs)
            if kind == "window"
            else recurrent(
                cell,
                motif_size or embedding_size,
                hidden_size,
                bidirectional=kind == "bidirectional",
                **layers,
                rngs=rngs,
            )
        )
        self.dropout = nn.Dropout(dropout, rngs=rngs)
        self.output = nnx.Linear(self.body.out_features, len(STRUCTURES), rngs=rngs)

    def __call__(self, ids: jax.Array, lengths: jax.Array) -> jax.Array:
        body = (
            functools.partial(baselines.delayed, self.body, delay=REACH)
            if self.kind == "delayed"
            else self.body
        )
        x = self.dropout(self.embedding(ids))
        if self.motifs:
            x = self.dropout(self.motifs(x, lengths=lengths))
        return self.output(self.dropout(body(x, lengths=lengths)))


class Predictor(nnx.Module):
    """The mean of `members` networks. `predict(["MKVLAA"])` gives `_`, `e` or `h` for each residue."""

    def __init__(self, *, members: int, rngs: nnx.Rngs, **settings: Any) -> None:
        self.members = nnx.List(Network(**settings, rngs=rngs) for _ in range(members))

    def log_probabilities(self, chains: Sequence[str]) -> list[np.ndarray]:
        """For each chain of residues, `[members, time, 3]`."""
        graph, state = nnx.split(self)
        encoded = [RESIDUES.encode(chain.upper()) for chain in chains]
        results: dict[int, np.ndarray] = {}
        for bucket in bucket_batches([len(chain) for chain in chains], 8_192, shortest=512, growth=4):
            log_p = np.asarray(_log_probabilities(graph, state, *bucket.pad(encoded)))
            results |= {
                index: log_p[:, row, : len(chains[index])] for row, index in enumerate(bucket.indices)
            }
        return [results[index] for index in range(len(chains))]

    def predict(self, chains: Sequence[str]) -> list[str]:
        likeliest = (np.exp(log_p).mean(0).argmax(-1) for log_p in self.log_probabilities(chains))
        return ["".join(STRUCTURES[index] for index in indices) for indices in likeliest]

    def to_onnx(self, path: exports.Path) -> None:
        inputs = exports.example(), exports.LENGTHS
        exports.export(self._graph, path, inputs, residues=RESIDUES.tokens, structures=list(STRUCTURES))

    def _graph(self, ids: jax.Array, lengths: jax.Array) -> dict[str, jax.Array]:
        logits = jnp.stack([member(ids, lengths) for member in self.members])
        return {"probabilities": jax.nn.softmax(logits).mean(0)}


@quick_jit
def _log_probabilities(graph: Any, state: Any, ids: jax.Array, lengths: jax.Array) -> jax.Array:
    return jax.nn.log_softmax(jnp.stack([member(ids, lengths) for member in nnx.merge(graph, state).members]))
