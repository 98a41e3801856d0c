"""`seqjax speech`: train a speech recogniser with CTC, or transcribe files with a saved one."""

import csv
import dataclasses
import io
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal

import jax
import numpy as np
import optax
import tyro
from flax import nnx

from seqjax import heads, train
from seqjax.data import (
    Recording,
    Splits,
    audio_files,
    read_audio,
    read_recordings,
    read_transcript,
    replacing,
    split_recordings,
)
from seqjax.extras import require
from seqjax.tasks.options import saved_model
from seqjax.tasks.runs import Run
from seqjax.tasks.sounds import SoundOptions, fingerprint, fsdd
from seqjax.tasks.speech_corpus import Batch, Corpus, check_learnable
from seqjax.tasks.speech_inputs import spoken_strings
from seqjax.tasks.speech_model import Recognizer, spectra_of, split_units
from seqjax.tasks.terminal import printable, show

SIZES = {"quick": {"hidden_size": 96, "dropout": 0.0}, "best": {"hidden_size": 128, "dropout": 0.1}}
EPOCHS = {"quick": 11, "best": 26}
LEARNING_RATES, WEIGHT_DECAY = {"lstm": 1e-2, "gru": 6e-3, "tanh": 2e-3}, 0.15


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(SoundOptions):
    """Train a log-mel BiLSTM with CTC to transcribe speech. Each of your files needs a .txt beside it."""

    files: tyro.conf.Positional[tuple[Path, ...]] = ()
    """Sound files, or folders of them, to transcribe with --model."""
    units: Literal["characters", "words"] = "characters"
    """What the model writes, and its errors are counted in. Words suit a small vocabulary."""
    hold_out: str | None = None
    """A speaker to leave out of training and validation, and to test on. Yours is a sub-folder of --data."""

    RECIPE: ClassVar[tuple[str, ...]] = (*SoundOptions.RECIPE, "units", "hold_out")

    def check(self) -> None:
        super().check()
        if bool(self.model) != bool(self.files):
            raise ValueError("Train with --data and no FILE, or transcribe with --model DIR FILE...")
        if self.data == "fsdd" and self.units == "words":
            raise ValueError("The transcripts of fsdd have one character for each digit. Leave out --units.")


def run(options: Options) -> None:
    require("rapidfuzz", extra="audio")  # before training, not after its first epoch
    if options.model:
        transcribe_only(options, options.model)
        return
    splits, tests = choose_splits(options)
    folder = Run("speech", options, fingerprint(splits))
    recognizer, metrics = learn(splits, options, folder)
    scores = {}
    for name, recordings in tests.items():
        said, heard = (
            [r.transcript for r in recordings],
            recognizer.transcribe([r.samples for r in recordings]),
        )
        write_table(folder.path / f"{name}.tsv", [r.name for r in recordings], said, heard)
        scores[name] = label_error(said, heard, options.units)
    folder.finish(**scores, hold_out=options.hold_out, units=options.units, **metrics)
    show("", f"Label error: edits for each of the {options.units} said")
    names = {"test": f"test, {options.hold_out} alone" if options.hold_out else "test"}
    for name, score in ({"validation": metrics["validation"]} | scores).items():
        show(f"  {names.get(name, name.replace('_', ' ')):<22} {score:.2%}")
    show(f"model: {folder.path / 'model.npz'}")


def transcribe_only(options: Options, path: Path) -> None:
    recognizer = train.load_model(saved_model(path), Recognizer)
    files = [file for given in options.files for file in audio_files(given)]
    said, heard = [read_transcript(file) for file in files], []
    folder = Run("speech", options, data=str(path)) if options.out else None
    for file in files:
        heard += recognizer.transcribe([read_audio(file, recognizer.rate).samples])
        show(f"{file}: {heard[-1]}")
    score = label_error(said, heard, recognizer.units) if any(said) else None
    if score is not None:
        show(f"label error {score:.2%}, in the {sum(map(bool, said))} files with a transcript")
    if folder:
        write_table(folder.path / "test.tsv", list(map(str, files)), said, heard)
        folder.finish(test=score, units=recognizer.units)


def choose_splits(options: Options) -> tuple[Splits, dict[str, list[Recording]]]:
    """The splits without the speaker held out, and the utterances to score in the end, by name."""
    if options.data == "fsdd":
        splits = fsdd()
    else:
        recordings = read_recordings(str(options.data), transcripts=True)
        for recording in recordings:
            check_learnable(recording, options.units)
        splits = split_recordings(recordings, str(options.data))
    tests = {"test": splits.test}
    if options.hold_out is not None:
        splits, stranger = leave_out(splits, unicodedata.normalize("NFC", options.hold_out))
        tests = {"test": stranger} | ({"other_speakers": splits.test} if splits.test else {})
    if options.data == "fsdd":
        splits = splits._replace(validation=spoken_strings(splits.validation))
        tests = {name: spoken_strings(recordings) for name, recordings in tests.items()}
    return splits, tests


def leave_out(splits: Splits, speaker: str) -> tuple[Splits, list[Recording]]:
    """The splits without `speaker`, and all of that speaker's recordings."""
    speakers = sorted({r.speaker for split in splits for r in split} - {""})
    if speaker not in speakers:
        known = ", ".join(speakers) or "none: give each a sub-folder"
        raise ValueError(f"--hold-out must be one of the speakers ({known:.300}), got {speaker!r}.")
    rest = Splits(*([r for r in split if r.speaker != speaker] for split in splits))
    if not (rest.training and rest.validation):
        raise ValueError(f"Without {speaker}, training or validation has no recordings. Add other speakers'.")
    return rest, [r for split in splits for r in split if r.speaker == speaker]


def learn(splits: Splits, options: Options, folder: Run) -> tuple[Recognizer, dict[str, Any]]:
    corpus, cell = (
        Corpus(splits.training, options.units, digits=options.data == "fsdd"),
        options.cell or "lstm",
    )
    settings: dict[str, Any] = {
        "labels": corpus.labels,
        "units": options.units,
        "rate": splits.training[0].rate,
        "stride": corpus.stride,
        "cell": cell,
        **SIZES[options.preset],
    }
    recognizer = Recognizer(**settings, rngs=nnx.Rngs(options.seed))
    recognizer.calibrate(corpus.sample(1_000))
    said, spectra = zip(
        *((r.transcript, spectra_of(r.samples, r.rate)) for r in splits.validation), strict=True
    )
    epochs = options.epochs or EPOCHS[options.preset]
    schedule = train.warmup_then_decay(LEARNING_RATES[cell], epochs * corpus.steps_per_epoch)
    return recognizer, folder.fit(
        "model",
        recognizer,
        settings,
        loss,
        lambda epoch: corpus.batches(recognizer, np.random.default_rng([options.seed, epoch])),
        optimizer=optax.adamw(schedule, b2=0.98, weight_decay=WEIGHT_DECAY),
        epochs=epochs,
        average=0.995,
        validate=lambda model: label_error(said, model.read(spectra), options.units),
        maximize=False,
    )


def loss(recognizer: Recognizer, batch: Batch) -> jax.Array:
    steps, lengths, labels, label_lengths = batch
    logits = recognizer(steps, lengths)
    # `Corpus` gives every transcript enough steps, so there is nothing to warn of.
    return heads.ctc_loss(logits, labels, lengths=lengths, label_lengths=label_lengths, warn=False)


def label_error(said: Sequence[str], heard: Sequence[str], units: str) -> float:
    """Insertions, deletions and substitutions for each label said, where that is known."""
    distance = require("rapidfuzz.distance.Levenshtein", extra="audio").distance
    pairs = [(split_units(a, units), split_units(b, units)) for a, b in zip(said, heard, strict=True) if a]
    return sum(distance(a, b) for a, b in pairs) / sum(len(a) for a, _ in pairs)


def write_table(path: Path, *columns: Sequence[str]) -> None:
    """A cell that a spreadsheet would take for a formula gets an apostrophe before it."""
    table = io.StringIO()
    writer = csv.writer(table, delimiter="\t", lineterminator="\n")
    for row in [("recording", "said", "heard"), *zip(*columns, strict=True)]:
        writer.writerow("'" * cell.startswith(tuple("=+-@")) + printable(cell) for cell in row)
    with replacing(path) as file:
        file.write(table.getvalue().encode())
