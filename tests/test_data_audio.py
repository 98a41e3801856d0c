"""Sound files, their spectra, and folders of them."""

import os
import re
import struct
import tarfile
import unicodedata
import wave

import numpy as np
import pytest
from sound_files import encoded

from seqjax.data import LeftOutWarning, audio, dataset_files, recordings
from seqjax.data.audio import audio_files, read_audio, write_audio
from seqjax.data.clips import read_transcript
from seqjax.data.recordings import read_fsdd, read_recordings, split_recordings
from seqjax.data.spectra import BLOCK, log_mel


def tone(rate, frequency=440, seconds=0.5):
    return 0.4 * np.sin(2 * np.pi * frequency * np.arange(round(rate * seconds)) / rate)


NOISE = np.random.default_rng(0).uniform(-0.3, 0.3, 40_000)
ID3V1, ID3V2 = b"TAG" + b"title".ljust(125, b"\0"), b"ID3\3\0\0\0\0\0\x10TIT2\0\0\0\6\0\0\0title"

pytestmark = pytest.mark.filterwarnings("error::seqjax.data.LeftOutWarning", "ignore:.*damage or tags")


@pytest.mark.parametrize(
    ("name", "kind", "codec", "rate", "tolerance"),
    [
        ("a.wav", "wav", "pcm_u8", 11_025, 1e-2),
        ("A.WAV", "wav", "pcm_s16le", 44_100, 2e-3),
        ("a.wav", "wav", "pcm_s24le", 96_000, 2e-3),
        ("a.wav", "wav", "pcm_f32le", 22_051, 2e-3),
        ("a.wav", "wav", "pcm_f64le", 4_000, 2e-3),
        ("a.wav", "wav", "pcm_mulaw", 8_000, 2e-2),
        ("a.Flac", "flac", "flac", 48_000, 2e-3),
        ("a.ogg", "ogg", "vorbis", 32_000, 3e-2),
        ("a.opus", "ogg", "libopus", 48_000, 3e-2),
        ("a.mp3", "mp3", "libmp3lame", 44_100, 3e-2),
        ("a.m4a", "ipod", "aac", 44_100, 1e-1),
        ("a.m4a", "ipod", "alac", 44_100, 2e-3),
        ("a.aiff", "aiff", "pcm_s16be", 44_100, 2e-3),
        ("a.webm", "webm", "libopus", 48_000, 3e-2),
        ("an mp3.wav", "mp3", "libmp3lame", 44_100, 3e-2),
    ],
)
def test_every_form_of_a_stereo_file_gives_the_same_sound(name, kind, codec, rate, tolerance, tmp_path):
    (tmp_path / name).write_bytes(encoded(np.outer(tone(rate), [1.5, 0.5]), kind, codec, rate))
    [file] = audio_files(tmp_path)
    samples, _ = read_audio(file, 8_000)
    assert samples.dtype == np.float32
    np.testing.assert_allclose(samples[200:3_800], tone(8_000)[200:3_800], atol=tolerance)


def pitch(second):
    return np.abs(np.fft.rfft(second)).argmax()


def read(content, folder):
    """The sound in `content`, whose length the check of a folder must find too."""
    (folder / "a").write_bytes(content)
    sound = read_audio(folder / "a")
    assert audio.audio_header(folder / "a")[0] == pytest.approx(len(sound.samples) / sound.rate, abs=0.5)
    return sound.samples


def test_integers_are_read_exactly_from_any_number_of_channels(tmp_path):
    levels = np.random.default_rng(0).integers(-(2**15), 2**15, (999, 9), np.int16)
    with wave.open(str(tmp_path / "a.wav"), "wb") as file:
        file.setparams((9, 2, 8_000, 0, "NONE", ""))
        file.writeframes(levels.tobytes())
    np.testing.assert_allclose(read_audio(tmp_path / "a.wav").samples, levels.mean(1) / 2**15, atol=1e-7)


def test_flac_of_unknown_length_is_read_whole(tmp_path):
    content = bytearray(encoded(NOISE, "flac", "flac"))
    content[21:26] = bytes([content[21] & 0xF0, 0, 0, 0, 0])  # the 36 bits that count the samples
    np.testing.assert_allclose(read(content, tmp_path), NOISE, atol=1e-4)


@pytest.mark.parametrize(("kind", "codec"), [("ogg", "vorbis"), ("ogg", "libopus"), ("mp3", "libmp3lame")])
def test_streams_joined_end_to_end_are_read_whole(kind, codec, tmp_path):
    first, second = (encoded(np.outer(tone(48_000, hz, 1), [1, 1]), kind, codec, 48_000) for hz in (400, 900))
    samples = read(first + second, tmp_path)
    assert len(samples) == pytest.approx(96_000, abs=2_500)
    assert (pitch(samples[:48_000]), pitch(samples[-48_000:])) == (400, 900)


def test_a_file_may_change_its_rate_and_channels(tmp_path):
    mono = encoded(tone(32_000, 400, 1), "mp3", "libmp3lame", 32_000)
    stereo = encoded(np.outer(tone(48_000, 900, 1), [1, 1]), "mp3", "libmp3lame", 48_000)
    samples = read(mono + stereo, tmp_path)
    assert (pitch(samples[:48_000]), pitch(samples[-48_000:])) == (400, 900)


def test_opus_without_the_end_flag_is_read_whole(tmp_path):
    whole = encoded(NOISE, "ogg", "libopus", 48_000)
    start = whole.rindex(b"OggS")
    page, checksum = bytearray(whole[start:]), 0
    page[5], page[22:26] = page[5] & ~4, bytes(4)
    for byte in page:
        checksum ^= byte << 24
        for _ in range(8):
            checksum = checksum << 1 ^ (0x104C11DB7 if checksum >> 31 else 0)
    page[22:26] = struct.pack("<I", checksum)
    samples = read(whole[:start] + page, tmp_path)
    np.testing.assert_array_equal(samples[: len(NOISE)], read(whole, tmp_path))


@pytest.mark.parametrize("tag", [ID3V1, ID3V2], ids=["1", "2"])
@pytest.mark.parametrize(
    ("kind", "codec"), [("wav", "pcm_s16le"), ("flac", "flac"), ("ogg", "libopus"), ("mp3", "libmp3lame")]
)
def test_a_trailing_id3_tag_changes_nothing(kind, codec, tag, tmp_path):
    content = encoded(NOISE, kind, codec)
    np.testing.assert_array_equal(read(content + tag, tmp_path), read(content, tmp_path))


def test_a_title_need_not_be_utf8(tmp_path):
    content = encoded(NOISE, title="cafe").replace(b"cafe", b"caf\xe9")
    np.testing.assert_allclose(read(content, tmp_path), NOISE, atol=1e-4)


def test_a_cut_file_gives_what_a_player_plays(tmp_path):
    np.testing.assert_allclose(read(encoded(NOISE)[:-16_000], tmp_path), NOISE[:-8_000], atol=1e-4)
    with pytest.warns(LeftOutWarning) as caught:
        samples = read(encoded(NOISE, "flac", "flac")[:50_000], tmp_path)
    assert f"only {len(samples) / 8_000:.3f} of its 5.000 s" in str(caught[-1].message)
    assert caught[-1].filename == __file__
    np.testing.assert_allclose(samples, NOISE[: max(len(samples), 8_000)], atol=1e-4)


def test_damage_is_told_and_the_sound_after_it_is_read(tmp_path):
    content = bytearray(encoded(NOISE, "ipod", "aac"))
    content[9_000:10_000] = b"\xff" * 1_000
    (tmp_path / "a").write_bytes(content)
    with pytest.warns(LeftOutWarning) as caught:
        assert len(read_audio(tmp_path / "a").samples) > 0.9 * len(NOISE)
    assert re.search(r"from \d\.\d+ s: left out .* bytes of damage", str(caught[0].message))


def test_a_playlist_cannot_make_the_decoder_open_other_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_audio("other.wav", NOISE, 8_000)
    (tmp_path / "list.wav").write_text("ffconcat version 1.0\nfile other.wav\n")
    with pytest.raises(ValueError, match=r"list\.wav: expected a sound file"):
        read_audio("list.wav")


def test_resampling_removes_what_would_alias(tmp_path):
    write_audio(tmp_path / "high.wav", tone(44_100, frequency=7_000), 44_100)
    assert np.abs(read_audio(tmp_path / "high.wav", 8_000).samples[100:-100]).max() < 1e-3


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"Not a sound at all.\n" * 9, "expected a sound file"),
        (encoded(NOISE)[:30], "expected a sound file"),
        (encoded(NOISE, "ipod", "aac")[:-2_000], "damaged"),
        (encoded(NOISE)[: -2 * len(NOISE)], "no samples"),
        (encoded(np.insert(NOISE, 4_000, np.nan), codec="pcm_f32le"), "at 0.500 s: samples must be finite"),
        (encoded(NOISE * 1e30, codec="pcm_f32le"), "near -1 to 1"),
        (encoded(NOISE, rate=2), "rate must be"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_gets_one_line_with_its_name_and_the_cause(content, cause, tmp_path):
    (tmp_path / "bad.wav").write_bytes(content)
    with pytest.raises(ValueError, match=rf"^[^\n]*bad\.wav[^\n]*{cause}[^\n]*$"):
        read_audio(tmp_path / "bad.wav")


@pytest.mark.parametrize("size", [0, 0xFFFFFFFF, 0x7FFFF000])
def test_a_file_recorded_through_a_pipe_is_not_taken_for_a_truncated_one(size, tmp_path):
    content = bytearray(encoded(NOISE))
    data = content.index(b"data")
    content[4:8] = content[data + 4 : data + 8] = struct.pack("<I", size)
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
    monkeypatch.setattr(audio, "MOST_SAMPLES", 30_000)
    for reader in (read_audio, read_recordings):
        with pytest.raises(ValueError, match=r"long\.wav: a file may have 30,000 samples"):
            reader(tmp_path / "long.wav")


@pytest.mark.parametrize(
    ("samples", "codec", "step"),
    [
        (NOISE, "pcm_u8", 2**-7),
        (np.round(NOISE * 128) / 128, "pcm_s16le", 2**-7),
        (np.round(NOISE * 128)[:, None] / [128, 128], "pcm_f32le", 2**-7),
        (NOISE, "pcm_s16le", 2**-15),
        (NOISE * 0, "pcm_f32le", 2**-15),
    ],
)
def test_dequantising_fills_the_gaps_between_the_levels_that_a_file_really_has(
    samples, codec, step, tmp_path
):
    (path := tmp_path / "a.wav").write_bytes(encoded(samples, codec=codec))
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
    with pytest.warns(LeftOutWarning) as caught:
        found = read_recordings(tmp_path)
    assert [str(warning.message).removeprefix(f"{tmp_path}: left out ") for warning in caught] == [
        "'notes.md': not a kind of file that is read here.",
        "'.Trash/old.wav': hidden.",
        "'x/copy.wav': the same sound as another file.",
    ]
    assert [(r.speaker, r.rate, len(r.samples)) for r in found] == [("", 12_000, 6_000), ("x", 12_000, 6_000)]
    with pytest.raises(ValueError, match="3 or more distinct recordings, got 2"):
        split_recordings(found, tmp_path)
    with pytest.raises(ValueError, match=r"b\.WAV: expected its transcript beside it. Write it in b\.txt"):
        read_recordings(tmp_path / "b.WAV", transcripts=True)


def test_a_folder_of_one_wav_and_four_mp3s_gives_five_recordings(tmp_path):
    write_audio(tmp_path / "0.wav", tone(8_000), 8_000)
    for index in range(1, 5):
        (tmp_path / f"{index}.mp3").write_bytes(encoded(tone(8_000, 200 * index), "mp3", "libmp3lame"))
    for index in range(5):
        (tmp_path / f"{index}.TXT").write_text(str(index))
    assert [r.transcript for r in read_recordings(tmp_path, transcripts=True)] == list("01234")


def test_a_speakers_folder_may_be_a_link(tmp_path):
    for index, name in enumerate(["data/here/a.wav", "elsewhere/a.wav", "unrelated/a.wav"]):
        write_audio(tmp_path / name, tone(8_000, 300 + index), 8_000)
    (tmp_path / "data/linked").symlink_to("../elsewhere")
    (tmp_path / "data/here/loop").symlink_to("..")
    (tmp_path / "data/up").symlink_to("..")
    assert [r.speaker for r in read_recordings(tmp_path / "data")] == ["here", "linked"]
    (tmp_path / "data/unplugged").symlink_to("../nowhere")
    with pytest.warns(LeftOutWarning, match="'unplugged'"):
        read_recordings(tmp_path / "data")


def test_one_take_in_two_formats_stays_on_one_side():
    found = [recordings.Recording(f"{i}.{kind}", NOISE, 8_000) for i in range(5) for kind in ("wav", "mp3")]
    takes = [{r.name[0] for r in split} for split in split_recordings(found, "here")]
    assert [len(names) for names in takes] == [3, 1, 1]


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
@pytest.mark.long
def test_fsdd():
    splits = read_fsdd(dataset_files("fsdd")["recordings"], dequantize=True)
    takes = [{int(r.name.split("_")[2]) for r in split} for split in splits]
    assert takes == [set(range(10, 50)), set(range(5, 10)), set(range(5))]
    assert [len(split) for split in splits] == [2_400, 300, 300]
    nicolas = next(r.samples for r in splits.test if r.speaker == "nicolas")
    assert 0.2 < np.abs(nicolas * 128 - np.round(nicolas * 128)).mean() < 0.3  # 0 if it kept to 8-bit levels
