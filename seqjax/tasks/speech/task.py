"""`seqjax speech`: train a speech recogniser with CTC, or transcribe files with a saved one."""

import csv
import io
from collections.abc import Sequence
from pathlib import Path

from seqjax.data import find_clips, read_clips, replacing
from seqjax.extras import require
from seqjax.tasks.curves import Measures
from seqjax.tasks.driver import Task
from seqjax.tasks.runs import Run
from seqjax.tasks.sounds import fingerprint
from seqjax.tasks.speech.model import Recognizer
from seqjax.tasks.speech.options import Options
from seqjax.tasks.speech.splits import Utterances, choose_splits
from seqjax.tasks.speech.training import label_error, learn
from seqjax.tasks.terminal import printable, show


class Speech(Task[Options, Utterances, Recognizer]):
    name, model_class, outputs = "speech", Recognizer, ("test.tsv", "other_speakers.tsv")

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        require("rapidfuzz", extra="audio")  # before training, not after its first epoch
        self.clips = [clip for given in options.files for clip in find_clips(given)]

    def read(self) -> Utterances:
        return choose_splits(self.options)

    def fingerprint(self, data: Utterances) -> object:
        return fingerprint(data.splits)

    def train(self, data: Utterances, folder: Run) -> Recognizer:
        units, hold_out = self.options.units, self.options.hold_out
        recognizer, metrics = learn(data.splits, self.options, folder)
        scores = {}
        for name, recordings in data.tests.items():
            said = [r.transcript for r in recordings]
            heard = recognizer.transcribe([r.samples for r in recordings])
            write_table(folder.path / f"{name}.tsv", [r.name for r in recordings], said, heard)
            scores[name] = label_error(said, heard, units)
        folder.record(**scores, hold_out=hold_out, units=units, **metrics)

        show("", f"Label error: edits for each of the {units} said")
        names = {"test": f"test, {hold_out} alone" if hold_out else "test"}
        for name, score in ({"validation": metrics["validation"]} | scores).items():
            show(f"  {names.get(name, name.replace('_', ' ')):<22} {score:.2%}")
        show(f"model: {folder.path / 'model.npz'}")
        return recognizer

    def measures(self, model: Recognizer) -> Measures:
        return Measures("nats a recording", f"error rate, in {self.options.units}")

    def use(self, model: Recognizer, folder: Run) -> None:
        """Transcribe the user's files, and score those that have a transcript."""
        if not self.clips:
            return
        said, heard = [clip.transcript for clip in self.clips], []
        for recording in read_clips(self.clips, model.rate):
            heard += model.transcribe([recording.samples])
            show(f"{recording.name}: {heard[-1]}")
        score = label_error(said, heard, model.units) if any(said) else None
        if score is not None:
            show(f"label error {score:.2%}, in the {sum(map(bool, said))} files with a transcript")
        write_table(folder.path / "test.tsv", [clip.name for clip in self.clips], said, heard)
        folder.record(test=score, units=model.units)


def write_table(path: Path, *columns: Sequence[str]) -> None:
    """A cell that a spreadsheet would take for a formula gets an apostrophe before it."""
    table = io.StringIO()
    writer = csv.writer(table, delimiter="\t", lineterminator="\n")
    for row in [("recording", "said", "heard"), *zip(*columns, strict=True)]:
        quoted = (f"'{cell}" if cell.startswith(("=", "+", "-", "@")) else cell for cell in row)
        writer.writerow(map(printable, quoted))
    with replacing(path) as file:
        file.write(table.getvalue().encode())
