"""Sound files, their spectra, and folders of them."""

import io
import os
import struct
import tarfile
import unicodedata

import numpy as np
import pytest
import soundfile

from seqjax.data import audio, dataset_files, recordings
from seqjax.data.audio import audio_files, read_audio, write_audio
from seqjax.data.recordings import read_fsdd, read_recordings, read_transcript, split_recordings
from seqjax.data.spectra import BLOCK, log_mel


def tone(rate, frequency=440, seconds=0.5):
    return 0.4 * np.sin(2 * np.pi * frequency * np.arange(round(rate * seconds)) / rate)


def encoded(samples, kind="WAV", subtype=None, rate=8_000):
    soundfile.write(file := io.BytesIO(), samples, rate, subtype, format=kind)
    return file.getvalue()


NOISE = np.random.default_rng(0).uniform(-0.3, 0.3, 40_000)


@pytest.mark.parametrize(
    ("name", "kind", "subtype", "rate", "tolerance"),
    [
        ("a.wav", "WAV", "PCM_U8", 11_025, 1e-2),
        ("A.WAV", "WAV", "PCM_16", 44_100, 2e-3),
        ("a.wav", "WAVEX", "PCM_24", 96_000, 2e-3),
        ("a.wav", "WAV", "FLOAT", 22_051, 2e-3),
        ("a.wav", "WAV", "DOUBLE", 4_000, 2e-3),
        ("a.wav", "WAV", "ULAW", 8_000, 2e-2),
        ("a.Flac", "FLAC", "PCM_24", 48_000, 2e-3),
        ("a.ogg", "OGG", "VORBIS", 32_000, 3e-2),
        ("a.opus", "OGG", "OPUS", 48_000, 3e-2),
    ],
)
def test_every_form_of_a_stereo_file_gives_the_same_sound(name, kind, subtype, rate, tolerance, tmp_path):
    (tmp_path / name).write_bytes(encoded(np.outer(tone(rate), [1.5, 0.5]), kind, subtype, rate))
    [file] = audio_files(tmp_path)
    samples, _ = read_audio(file, 8_000)
    assert samples.dtype == np.float32
    np.testing.assert_allclose(samples[200:3_800], tone(8_000)[200:3_800], atol=tolerance)


def test_resampling_removes_what_would_alias(tmp_path):
    write_audio(tmp_path / "high.wav", tone(44_100, frequency=7_000), 44_100)
    assert np.abs(read_audio(tmp_path / "high.wav", 8_000).samples[100:-100]).max() < 1e-3


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"Not a sound at all.\n" * 9, "expected a complete WAV"),
        (encoded(NOISE)[:30], "expected a complete WAV"),
        (encoded(NOISE)[:16_044], "at 1.000 s: the file is cut short"),
        (encoded(NOISE, "FLAC")[:30_000], "expected a complete WAV, FLAC"),
        (encoded(NOISE, "OGG")[:-2_000], "cut short"),
        (encoded(NOISE[:0]), "no samples"),
        (encoded(np.insert(NOISE, 4_000, np.nan), subtype="FLOAT"), "at 0.500 s: samples must be finite"),
        (encoded(NOISE * 1e30, subtype="FLOAT"), "near -1 to 1"),
        (encoded(NOISE, rate=2), "rate must be"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_gets_one_line_with_its_name_and_the_cause(content, cause, tmp_path):
    (tmp_path / "bad.wav").write_bytes(content)
    with pytest.raises(ValueError, match=rf"^[^\n]*bad\.wav[^\n]*{cause}[^\n]*$"):
        read_audio(tmp_path / "bad.wav")


@pytest.mark.parametrize("size", [0xFFFFFFFF, 0x7FFFF000])
def test_a_file_recorded_through_a_pipe_is_not_taken_for_a_truncated_one(size, tmp_path):
    content = bytearray(encoded(NOISE))
    content[4:8] = content[40:44] = struct.pack("<I", size)
    (tmp_path / "piped.wav").write_bytes(content)
    np.testing.assert_allclose(read_audio(tmp_path / "piped.wav").samples, NOISE, atol=1e-4)


def test_size_limits(tmp_path, monkeypatch):
    write_audio(tmp_path / "long.wav", NOISE, 8_000)
    monkeypatch.setattr(audio, "MOST_SAMPLES", 50_000)
    with pytest.raises(ValueError, match=r"long\.wav: a file may have 50,000 samples.* got 80,000"):
        read_audio(tmp_path / "long.wav", 16_000)
    monkeypatch.setattr(recordings, "MOST_HOURS", 0.001)
    with pytest.raises(ValueError, match=r"a folder may hold 0\.001 hours"):
        read_recordings(tmp_path)


@pytest.mark.parametrize(
    ("samples", "subtype", "step"),
    [
        (NOISE, "PCM_U8", 2**-7),
        (np.round(NOISE * 128) / 128, "PCM_16", 2**-7),
        (np.round(NOISE * 128)[:, None] / [128, 128], "FLOAT", 2**-7),
        (NOISE, "PCM_16", 2**-15),
        (NOISE * 0, "FLOAT", 2**-15),
    ],
)
def test_dequantising_fills_the_gaps_between_the_levels_that_a_file_really_has(
    samples, subtype, step, tmp_path
):
    (path := tmp_path / "a.wav").write_bytes(encoded(samples, subtype=subtype))
    dequantized = read_audio(path, dequantize=True).samples
    noise = (dequantized - read_audio(path).samples) / step
    np.testing.assert_allclose(np.quantile(noise, [0, 0.25, 0.75, 1]), [-0.5, -0.25, 0.25, 0.5], atol=0.01)
    np.testing.assert_array_equal(dequantized, read_audio(path, dequantize=True).samples)


def test_writing_clips_and_refuses_nan(tmp_path):
    write_audio(tmp_path / "a.wav", [2.0, -2.0, 0.25], 8_000)
    with pytest.raises(ValueError, match="1 NaN"):
        write_audio(tmp_path / "a.wav", [np.nan], 8_000)
    np.testing.assert_allclose(read_audio(tmp_path / "a.wav").samples, [1, -1, 0.25], atol=1e-4)


def test_log_mel_follows_its_definition_across_blocks():
    samples = np.resize(NOISE, 80 * (BLOCK + 5) + 7)
    spectra = log_mel(samples, 8_000, bands=12)
    assert (spectra.shape, spectra.dtype) == ((BLOCK + 6, 12), np.float32)
    edges = 700 * (10 ** (np.linspace(0, 2595 * np.log10(1 + 4_000 / 700), 14) / 2595) - 1)
    hertz, n = np.arange(129)[:, None] * 8_000 / 256, np.arange(200)
    rising, falling = (hertz - edges[:-2]) / np.diff(edges)[:-1], (edges[2:] - hertz) / np.diff(edges)[1:]
    filters = np.minimum(rising, falling).clip(0)
    for t in (0, 1, BLOCK - 1, BLOCK, BLOCK + 5):
        frame = np.pad(samples, 100)[80 * t : 80 * t + 200] * np.sin(np.pi * n / 200) ** 2
        power = np.abs(np.exp(-2j * np.pi * hertz * n / 8_000) @ frame) ** 2
        np.testing.assert_allclose(spectra[t], np.log(power @ filters), atol=1e-4)


def test_log_mel_of_silence_and_of_one_sample_is_finite():
    assert np.isfinite(log_mel(np.zeros(800), 8_000)).all()
    assert log_mel([0.5], 16_000).shape == (1, 40)
    with pytest.raises(ValueError, match="in seconds"):
        log_mel(NOISE, 8_000, hop=1e-5)


def test_a_folder_is_read_without_hidden_files_and_copies(tmp_path):
    for name, frequency, rate in [
        ("x/a.wav", 300, 44_100),
        ("x/copy.wav", 300, 44_100),
        ("b.WAV", 500, 12_000),
    ]:
        write_audio(tmp_path / name, tone(rate, frequency), rate)
    for name in ("._b.wav", "x/.DS_Store", "notes.md", ".Trash/old.wav"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(b"\0\5\26\7")
    found = read_recordings(tmp_path)
    assert [(r.speaker, r.rate, len(r.samples)) for r in found] == [("", 12_000, 6_000), ("x", 12_000, 6_000)]
    with pytest.raises(ValueError, match="3 or more distinct recordings, got 2"):
        split_recordings(found, tmp_path)
    with pytest.raises(ValueError, match=r"b\.WAV: expected its transcript beside it. Write it in b\.txt"):
        read_recordings(tmp_path, transcripts=True)


def test_the_split_depends_on_neither_the_order_nor_the_folder():
    def names(folder, order):
        found = [recordings.Recording(f"{folder}/{i}.wav", NOISE, 8_000) for i in order]
        return [{os.path.basename(r.name) for r in split} for split in split_recordings(found, folder)]

    splits = names("here", range(30))
    assert splits == names("there", reversed(range(30)))
    assert (*map(len, splits), len(set.union(*splits))) == (24, 3, 3, 30)


def test_a_transcript_reads_the_same_however_it_was_saved(tmp_path):
    (tmp_path / "a.TXT").write_bytes(unicodedata.normalize("NFD", " Café\r\n\r\n학교\t").encode("utf-8-sig"))
    assert read_transcript(tmp_path / "a.wav") == "café 학교"


@pytest.mark.parametrize("content", [b"\r\n", "one".encode("utf-16"), "one".encode("utf-16-le"), b"caf\xe9"])
def test_a_transcript_that_is_empty_or_not_utf8_is_refused(content, tmp_path):
    (tmp_path / "a.txt").write_bytes(content)
    with pytest.raises(ValueError, match=r"a\.txt.*UTF-8"):
        read_transcript(tmp_path / "a.wav")


def test_another_archive_is_not_taken_for_fsdd(tmp_path):
    write_audio(tmp_path / "a.wav", NOISE, 8_000)
    with tarfile.open(archive := tmp_path / "fsdd.tar.gz", "w:gz") as tar:
        for name in ("top/recordings/1_theo_0.wav", "top/recordings/._1_theo_0.wav", "top/README.md"):
            tar.add(tmp_path / "a.wav", name)
    with pytest.raises(ValueError, match="got 1 with another checksum"):
        read_fsdd(archive)
    archive.write_bytes(archive.read_bytes()[:30_000])
    with pytest.raises(ValueError, match=r"complete \.tar\.gz"):
        read_fsdd(archive)


@pytest.mark.skipif("SEQJAX_DATA_DIR" not in os.environ, reason="needs the data sets")
def test_fsdd():
    splits = read_fsdd(dataset_files("fsdd")["recordings"], dequantize=True)
    takes = [{int(r.name.split("_")[2]) for r in split} for split in splits]
    assert takes == [set(range(10, 50)), set(range(5, 10)), set(range(5))]
    assert [len(split) for split in splits] == [2_400, 300, 300]
    nicolas = next(r.samples for r in splits.test if r.speaker == "nicolas")
    assert 0.2 < np.abs(nicolas * 128 - np.round(nicolas * 128)).mean() < 0.3  # 0 if it kept to 8-bit levels
