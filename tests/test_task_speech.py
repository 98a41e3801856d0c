"""`seqjax speech`."""

import csv
import json
import os
import shutil

import numpy as np
import pytest
from sound_files import encoded
from support import examples, run_script

from seqjax.__main__ import main
from seqjax.data.audio import write_audio
from seqjax.data.recordings import Recording
from seqjax.tasks import speech
from seqjax.tasks.sounds import fingerprint
from seqjax.tasks.speech.corpus import Corpus, steps_needed
from seqjax.tasks.speech.inputs import model_steps
from seqjax.tasks.speech.model import spectra_of
from seqjax.tasks.speech.splits import choose_splits
from seqjax.tasks.speech.task import write_table
from seqjax.tasks.speech.training import label_error
from seqjax.train import load_model

PITCHES = {"é": 350, "n": 1_100, "하": 2_600}


def say(text, rate=8_000, voice=1.0):
    """A language whose letters are notes."""
    time = np.arange(rate // 5) / rate
    return np.concatenate(
        [0.3 * np.sin(2 * np.pi * PITCHES[c] * voice * time) * np.hanning(len(time)) for c in text]
    )


def write_pair(path, samples, text):
    write_audio(path, samples, 8_000)
    path.with_suffix(".txt").write_text(text + "\n", encoding="utf-8")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("speech"), np.random.default_rng(0)
    for index in range(48):
        text = "".join(rng.choice(list(PITCHES), rng.integers(2, 6)))
        speaker, voice = ("high", 1.03) if index % 8 == 0 else ("low", rng.uniform(0.96, 1))
        write_pair(folder / "data" / speaker / f"{index}.wav", say(text, voice=voice), text)
    arguments = ["--data", folder / "data", "--out", folder / "run", "--epochs", 4, "--hold-out", "high"]
    assert main(["speech", *map(str, arguments)]) == 0
    return folder / "run"


def test_the_manuals_example(run, tmp_path, monkeypatch):
    shutil.copytree(run, tmp_path / "runs/digits")
    monkeypatch.chdir(tmp_path)
    write_audio("call.wav", say("né하"), 8_000)
    assert run_script(examples("docs/audio.md", "py"))["heard"] == ["né하"]


def test_it_learns_a_folder_and_scores_the_speaker_held_out(run):
    metrics = json.loads((run / "metrics.json").read_text(encoding="utf-8"))
    assert max(metrics["test"], metrics["validation"], metrics["other_speakers"]) < 0.1
    rows = (run / "test.tsv").read_text(encoding="utf-8").splitlines()[1:]
    assert [os.path.basename(os.path.dirname(row.split("\t")[0])) for row in rows] == ["high"] * 6


def test_a_saved_model_transcribes_any_sound(run, tmp_path, capsys):
    stereo = np.outer(say("n하é하", 44_100), [0.1, 0.05])
    (tmp_path / "a.FLAC").write_bytes(encoded(stereo, "flac", "flac", 44_100))
    (tmp_path / "a.txt").write_text("N하E\u0301N", encoding="utf-8-sig")
    write_audio(tmp_path / "b.wav", np.zeros(8_000), 8_000)
    write_audio(tmp_path / "c.wav", [0.1], 48_000)
    assert main(["speech", "--model", str(run), str(tmp_path)]) == 0
    said, silent, _, score = capsys.readouterr().out.splitlines()
    assert (said, silent) == (f"{tmp_path / 'a.FLAC'}: n하é하", f"{tmp_path / 'b.wav'}: ")
    assert score.startswith("label error 25.00%, in the 1 ")


def test_a_saved_model_scores_the_clips_of_a_manifest(run, tmp_path, capsys):
    write_audio(tmp_path / "a.wav", say("né하하n"), 8_000)
    (tmp_path / "m.csv").write_text(
        "path,start,end,text\na.wav,0.6,1,하n\na.wav,0,0.6,néé\n", encoding="utf-8"
    )
    assert main(["speech", "--model", str(run), str(tmp_path / "m.csv")]) == 0
    late, early, score = capsys.readouterr().out.splitlines()
    assert (late, early) == (f"{tmp_path / 'a.wav'} from 0.6 s: 하n", f"{tmp_path / 'a.wav'} from 0 s: né하")
    assert score.startswith("label error 20.00%")


def test_a_manifest_gives_the_splits_that_its_folder_does(run):
    folder = run.parent / "data"
    rows = [
        {"path": str(file), "text": file.with_suffix(".txt").read_text("utf-8"), "speaker": file.parent.name}
        for file in folder.rglob("*.wav")
    ]
    (run.parent / "m.jsonl").write_text("\n".join(map(json.dumps, rows)))
    listed, found = (
        choose_splits(speech.Options(data=str(data), hold_out="high"))
        for data in (run.parent / "m.jsonl", folder)
    )
    assert fingerprint(listed.splits) == fingerprint(found.splits)


@pytest.mark.parametrize(
    ("samples", "text", "cause"),
    [
        (say("n"), "a long sentence", "transcript needs 0.30 s of speech or more, got 0.20 s."),
        (np.zeros(8_000), "n", "1.00 s of silence"),
        (np.tile(say("n"), 305), "n", "up to 60 s, got 61.0 s"),
    ],
    ids=["short", "silent", "long"],
)
def test_a_pair_that_cannot_be_learnt_is_named(samples, text, cause, tmp_path, capsys):
    write_pair(tmp_path / "odd.wav", samples, text)
    assert main(["speech", "--data", str(tmp_path), "--out", str(tmp_path / "run")]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert "odd.wav: " in line
    assert cause in line
    assert not (tmp_path / "run").exists()


def test_an_unknown_speaker_is_refused(run, capsys):
    assert main(["speech", "--data", str(run.parent / "data"), "--hold-out", "High"]) == 1
    assert "one of the speakers (high, low), got 'High'" in capsys.readouterr().err


def test_label_error_counts_edits_over_all_labels():
    assert label_error(["1234", "56", ""], ["134", "5578", "9"], "characters") == 4 / 6
    assert label_error(["to be or"], ["to bee or"], "words") == 1 / 3


def test_a_table_keeps_text_as_text(tmp_path):
    write_table(tmp_path / "t", ["a\t\udce9", "b"], ['"so', "=1+1"], ["", "\u202e"])
    rows = list(csv.reader((tmp_path / "t").read_text(encoding="utf-8").splitlines(), delimiter="\t"))
    assert rows[1:] == [[r"a\t\udce9", '"so', ""], ["b", "'=1+1", r"\u202e"]]


def test_steps_do_not_depend_on_the_volume():
    noise, usual = np.random.default_rng(0).normal(size=4_000), np.linspace(-3, 3, 40)
    loud, quiet = (model_steps(spectra_of(noise * gain, 8_000), usual, 4) for gain in (0.2, 0.002))
    np.testing.assert_allclose(loud, quiet, atol=1e-3)


def test_fast_speech_always_keeps_a_step_for_each_label(run):
    fast = [Recording("", say("n" * (1 + i)), 8_000, transcript="aab" * 2 * (1 + i)) for i in range(10)]
    corpus, model = (
        Corpus(fast, "characters", digits=False),
        load_model(run / "model.npz", speech.Recognizer),
    )
    model.stride = corpus.stride
    assert corpus.stride == 2
    for _, lengths, labels, counts in corpus.batches(model, np.random.default_rng(0)):
        assert (lengths >= [steps_needed(ids[:n]) for ids, n in zip(labels, counts, strict=True)]).all()


@pytest.mark.skipif("SEQJAX_DATA_DIR" not in os.environ, reason="needs the data sets")
def test_fsdd_strings_keep_to_their_takes_and_leave_the_speaker_out():
    def parts(strings):
        return [name.split("_") for string in strings for name in string.name.split("+")]

    splits, tests = choose_splits(speech.Options(data="fsdd", hold_out="theo"))
    groups = splits.training, splits.validation, tests["other_speakers"]
    assert [{int(take) for *_, take in parts(g)} for g in groups] == [
        {*range(10, 50)},
        {*range(5, 10)},
        {*range(5)},
    ]
    assert "theo" not in {speaker for group in groups for _, speaker, _ in parts(group)}
    assert [speaker for _, speaker, _ in parts(tests["test"])] == ["theo"] * 4 * 500
    assert "".join(s.transcript for s in tests["test"]) == "".join(
        digit for digit, *_ in parts(tests["test"])
    )
