"""One training epoch of `seqjax tag` on the English Web Treebank, beside the same model in PyTorch."""

import itertools
import time

import jax
import numpy as np
import optax
import torch
from flax import nnx

from benchmarks.contenders.pytorch import DEVICE, Packed, Padding, Reversing
from benchmarks.timing import REST, in_turns, seconds_of
from seqjax import train
from seqjax.data import dataset_files, pad, read_conllu
from seqjax.tasks.tag import Tagger
from seqjax.tasks.tag import model as tag_model
from seqjax.tasks.tag.training import SIZES, settings_and_labels


class TorchTagger(torch.nn.Module):
    """`seqjax.tasks.tag.Tagger`, from its weights."""

    def __init__(self, ours, spelling_way, sentence_way):
        super().__init__()
        tables = ours.word_embedding, ours.affix_embedding, ours.character_embedding
        words, affixes, characters = (torch.tensor(np.asarray(table.embedding[...])) for table in tables)
        self.words, self.characters = (
            torch.nn.Embedding.from_pretrained(a, freeze=False) for a in (words, characters)
        )
        self.affixes = torch.nn.EmbeddingBag.from_pretrained(affixes, freeze=False, mode="sum")
        self.dropout = torch.nn.Dropout(SIZES["dropout"])
        self.spelling = spelling_way("LSTM", jax.device_get(ours.spelling_lstm.cells))
        self.sentence = sentence_way("LSTM", jax.device_get(ours.sentence_lstm.cells), self.dropout.p)
        self.output, self.tags = torch.nn.Linear(*ours.output.kernel.shape), len(ours.tags)
        self.output.load_state_dict(
            {
                "weight": torch.tensor(np.asarray(ours.output.kernel[...]).T),
                "bias": torch.tensor(np.asarray(ours.output.bias[...])),
            }
        )

    def forward(self, batch):
        forward, backward = self.spelling(self.characters(batch["characters"]), batch["spellings"]).chunk(
            2, -1
        )
        spelt = torch.cat(
            [forward[batch["spellings"].lengths - 1, torch.arange(forward.shape[1])], backward[0]], -1
        )
        parts = [
            self.words(batch["words"]),
            self.affixes(batch["affixes"]),
            spelt.index_select(0, batch["which"]),
        ]
        inputs = self.dropout(torch.cat(parts, -1)).view(
            -1, len(batch["sentences"].lengths), sum(a.shape[-1] for a in parts)
        )
        states = self.sentence(inputs, batch["sentences"]).flatten(0, 1)
        return self.output(self.dropout(states)).tensor_split([self.tags], -1)


def torch_batches(corpus, labels, count):
    """As many batches as ours, of equally many words. Sorted by length, they hold almost no padding."""
    sentences = sorted(np.split(np.arange(len(corpus.text)), corpus.lengths.cumsum()[:-1]), key=len)
    owners = (np.cumsum([len(s) for s in sentences]) - 1) * count // len(corpus.text)
    for _, group in itertools.groupby(zip(owners, sentences, strict=True), key=lambda pair: pair[0]):
        positions, lengths = pad([sentence for _, sentence in group])
        real, positions = (np.arange(positions.shape[1])[:, None] < lengths).ravel(), positions.T.ravel()
        text = corpus.text[positions]
        distinct, which = np.unique(text, return_inverse=True)
        letters = corpus.spelling_lengths[distinct].astype(np.int64)
        arrays = {
            "words": corpus.words[text],
            "affixes": corpus.affixes[text],
            "characters": corpus.spellings[distinct, : letters.max()].T,
            "which": which,
            "labels": np.where(real, labels[:, positions], -1),
            "positions": np.where(real, positions, -1),
        }
        yield {name: torch.tensor(a, dtype=torch.int64, device=DEVICE) for name, a in arrays.items()} | {
            "spellings": Padding.of(letters, letters.max()),
            "sentences": Padding.of(lengths.astype(np.int64), lengths.max()),
        }


def torch_epoch(model, batches):
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused=True)

    def run():
        for batch in batches:
            main, fine = (
                torch.nn.functional.cross_entropy(logits, labels, ignore_index=-1, label_smoothing=smoothing)
                for logits, labels, smoothing in zip(
                    model(batch), batch["labels"], (tag_model.LABEL_SMOOTHING, 0), strict=True
                )
            )
            optimizer.zero_grad()
            (loss := main + tag_model.FINE_TAG_WEIGHT * fine).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
            optimizer.step()
        return loss.item()

    return run


def measure():
    """Seconds for each contender. PyTorch gets the fastest of four ways to run the two ragged layers."""
    sentences = read_conllu(dataset_files("ud-english-ewt")["train"])
    settings, labels = settings_and_labels(sentences)
    ours = Tagger(**settings, rngs=nnx.Rngs(0))
    corpus = ours.encode([sentence.words for sentence in sentences])
    batches = [
        b | {"labels": labels[:, b["positions"]]} for b in corpus.training_batches(np.random.default_rng(0))
    ]
    theirs = list(torch_batches(corpus, labels, len(batches)))

    models = [
        TorchTagger(ours, *ways).to(DEVICE) for ways in itertools.product([Packed, Reversing], repeat=2)
    ]
    ours.eval()
    predicted, sample = np.array(ours.tags.encode(ours.predict(corpus))), theirs[len(theirs) // 2]
    real = sample["positions"] >= 0
    for model in models:
        agreement = (
            model.eval()(sample)[0].argmax(-1)[real].cpu().numpy()
            == predicted[sample["positions"][real].cpu()]
        ).mean()
        if agreement < 0.99:
            raise AssertionError(f"PyTorch's tagger agrees with ours on only {agreement:.0%} of the words")
    trials = in_turns({model: torch_epoch(model.train(), theirs[::10]) for model in models}, rounds=3)

    run_torch = torch_epoch(min(trials, key=trials.get), theirs)
    starts, ends, torch_seconds = [], [], []

    def between_epochs(model):
        jax.block_until_ready(nnx.state(model))
        ends.append(time.perf_counter())
        torch_seconds.append(seconds_of(run_torch))
        time.sleep(REST)
        starts.append(time.perf_counter())
        return 0.0

    train.fit(
        ours,
        tag_model.loss,
        batches,
        optimizer=optax.adamw(1e-3),
        epochs=4,
        validate=between_epochs,
        progress=False,
    )
    return {
        "seqjax": float(np.median(np.subtract(ends[1:], starts[:-1]))),
        "PyTorch": float(np.median(torch_seconds)),
    }
