"""Manifests of sound files, and LibriSpeech's layout."""

import warnings

import numpy as np
import pytest
from sound_files import encoded

from seqjax.data import Clip, find_clips, read_recordings, write_audio

NOISE = np.random.default_rng(0).uniform(-0.5, 0.5, 8_000)
FORMS = {
    "a.csv": 'path,text,speaker\nclips/a.wav,"""So"", she\nsaid",7\nclips/b.wav,Yes,8\n',
    "spreadsheet.CSV": "\ufeffMy corpus;;\r\nFile name;Speaker;Transcript\r\n"
    'clips\\a.wav;7;"""So"", she said"\r\n'
    ";;\r\nclips\\b.wav; 8 ;yes;\r\n",
    "common-voice.tsv": 'client_id\tpath\tsentence\tup_votes\n7\ta.wav\t"So", she said\t2\n8\tb.wav\tYes\t\n',
    "spreadsheet.tsv": 'path\ttext\tspeaker\na.wav\t"""So"", she said"\t7\n"b.wav"\tYes\t8',
    "nemo.json": '{"audio_filepath": "clips/a.wav", "duration": 0.1, '
    '"text": "\\"So\\", she said", "speaker": 7}\n'
    '\n{"audio_filepath": "clips/b.wav", "text": "yes", "speaker": "8", "offset": null}\n',
}


@pytest.fixture
def folder(tmp_path):
    write_audio(tmp_path / "clips/a.wav", NOISE, 8_000)
    write_audio(tmp_path / "clips/b.wav", -NOISE, 8_000)
    return tmp_path


@pytest.mark.parametrize("name", FORMS)
def test_every_form_of_manifest_gives_the_same_clips(name, folder):
    (folder / name).write_bytes(FORMS[name].encode())
    assert find_clips(folder / name, transcripts=True) == [
        Clip(folder / "clips/a.wav", "7", '"so", she said'),
        Clip(folder / "clips/b.wav", "8", "yes"),
    ]


def test_an_accent_in_a_name_may_be_composed_or_not(folder):
    (folder / "clips/a.wav").rename(folder / "e\u0301.wav")
    (folder / "m.csv").write_text("path\né.wav", encoding="utf-8")
    assert [clip.file.is_file() for clip in find_clips(folder / "m.csv")] == [True]


def test_a_manifest_may_list_parts_of_a_file(folder):
    (folder / "m.csv").write_text("path,offset,duration\na.wav,0.5,0.25\na.wav,0,0.125\na.wav,0.75,\n")
    parts = [NOISE[:1_000], NOISE[4_000:6_000], NOISE[6_000:]]
    for recording, part in zip(read_recordings(folder / "m.csv"), parts, strict=True):
        np.testing.assert_allclose(recording.samples, part, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("m.csv", "a.wav,yes", "line 1: expected a header"),
        ("m.csv", "path,text\n", "got none"),
        ("m.csv", "path,text\na.wav,yes\nc.wav,no", r"line 3: there is no file .*c\.wav"),
        ("m.csv", "path,text\na.wav,yes, sir", "line 2: expected the header's 2 cells, got 3"),
        ("m.csv", 'path,text\na.wav,"yes\nb.wav,no', "line 2: .* Check its quotes"),
        ("m.csv", "path,words\na.wav,yes", "line 2: expected what is said under text"),
        ("m.csv", "path;text;start\na.wav;yes;0,5", "line 2: expected a time in seconds"),
        ("m.csv", "path,text,start,end\na.wav,yes,0.5,0.2", "line 2: a clip must end after"),
        ("m.csv", "path,text,start,stop\na.wav,yes,0,8000", "within its 1.00 s, got 0 to 8000"),
        ("m.json", '[{"path": "a.wav"}]', "line 1: .* Save it as JSON Lines"),
        ("m.jsonl", '{"text": "yes"}', "line 1: expected a sound file under path"),
    ],
)
def test_a_bad_manifest_is_named(name, content, cause, folder):
    (folder / name).write_text(content)
    with pytest.raises(ValueError, match=cause):
        read_recordings(folder / name, transcripts=True)


@pytest.mark.parametrize("root", ["", "dev-clean", "dev-clean/19/198"])
def test_the_layout_of_librispeech_from_any_of_its_folders(root, tmp_path):
    chapter = tmp_path / "dev-clean/19/198"
    chapter.mkdir(parents=True)
    for index in range(2):
        (chapter / f"19-198-000{index}.flac").write_bytes(encoded(NOISE[index:], "flac", "flac"))
    (chapter / "19-198.trans.txt").write_text("19-198-0001 IT'S TWO\n19-198-0000 ONE\n")
    with warnings.catch_warnings(action="error"):
        found = read_recordings(tmp_path / root, transcripts=True)
    assert [(r.speaker, r.transcript) for r in found] == [("19", "one"), ("19", "it's two")]
    (chapter / "19-198.trans.txt").write_text("19-198-0000 ONE\n")
    with pytest.raises(ValueError, match="expected a line with 19-198-0001"):
        find_clips(tmp_path / root)
