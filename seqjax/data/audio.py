"""Sound files, read as mono float32 at any rate. Reading needs the extra `audio`, whose decoder is FFmpeg."""

import contextlib
import itertools
import wave
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from seqjax.data.files import replacing
from seqjax.data.folders import files_below
from seqjax.data.left_out import warn_left_out
from seqjax.extras import require

if TYPE_CHECKING:
    from av import AudioFrame, AudioStream, Packet

SUFFIXES = (
    *(".wav", ".wave", ".bwf", ".rf64", ".w64", ".aif", ".aiff", ".aifc", ".caf", ".au", ".snd", ".sph"),
    *(".flac", ".wv", ".ape", ".ogg", ".oga", ".opus", ".spx", ".mp3", ".mp2", ".mpga", ".m4a", ".m4b"),
    *(".aac", ".ac3", ".wma", ".amr", ".3gp", ".3ga", ".mp4", ".mka", ".webm", ".weba"),
)
CHAPTER_SUFFIX = ".trans.txt"  # of LibriSpeech's transcripts
MOST_SAMPLES = 2**27  # in one file, over all channels: 25 minutes of a CD
RATES = range(1_000, 768_001)
LOUDEST = 2.0**31  # float files may be scaled like integers
FINEST_STEP, COARSEST_STEP = 2.0**-15, 2.0**-7  # between the levels of 16 bits, and of 8
GUESSED_LENGTHS = "mp3", "aac"  # for these formats FFmpeg may work out a length from the bit rate
PADDING_SECONDS = 0.3  # a declared length may include this much of an encoder's padding


class Audio(NamedTuple):
    """One channel of sound."""

    samples: np.ndarray  # float32 [time], with full scale at 1
    rate: int  # samples a second


def read_audio(path: str | Path, rate: int | None = None, *, dequantize: bool = False) -> Audio:
    """Read what a player plays of a WAV, FLAC, Ogg, MP3, M4A or other sound file, with its channels averaged.

    A `LeftOutWarning` tells of any part that the decoder could not read.

    Args:
        path: A file of at most `MOST_SAMPLES` samples, before and after resampling.
        rate: Resample to this rate, through a low-pass filter. By default the file's own rate is kept.
        dequantize: Spread the samples over the gaps between their levels, as a model of densities needs.
            The noise depends only on the sound, so a file always reads the same.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     write_audio(f"{folder}/tone.wav", 0.5 * np.sin(np.arange(44_100) / 10), 44_100)
    ...     samples, rate = read_audio(f"{folder}/tone.wav", 8_000)
    >>> samples.shape, rate
    ((8000,), 8000)
    """
    with open(path, "rb") as file:
        return decode_audio(file, str(path), rate, dequantize=dequantize)


def decode_audio(file: BinaryIO, name: str, rate: int | None = None, *, dequantize: bool = False) -> Audio:
    """`read_audio` for an open file, which errors call `name`."""
    with _opened(file, name) as stream:
        parts = [
            Audio(_mono(channels, source, name, dequantize), source)
            for channels, source in _parts(stream, name)
        ]
        if not parts:
            raise ValueError(f"{name}: expected sound, but the file has no samples. Remove it.")
        seconds = sum(len(part.samples) / part.rate for part in parts)
        if (declared := _declared_seconds(stream)) > seconds + PADDING_SECONDS:
            warn_left_out(f"{name}: only {seconds:.3f} of its {declared:.3f} s could be read. Is it whole?")
    longest = max(parts, key=lambda part: len(part.samples))
    rate = longest.rate if rate is None else _checked_rate(rate, name)
    _check_size(round(seconds * rate), name)
    return Audio(np.concatenate([_resampled(*part, rate) for part in parts]), rate)


def audio_header(path: str | Path) -> tuple[float, int]:
    """A file's length in seconds and its rate, from its packets: headers may lie, and decoding is slow."""
    with open(path, "rb") as file, _opened(file, str(path)) as stream:
        rate, seconds = _checked_rate(stream.cctx.rate, str(path)), 0.0
        for packet in _packets(stream):
            seconds += _seconds(packet.duration, stream)
            _check_size(round(seconds * rate * stream.cctx.channels), str(path))
        return seconds, rate


def write_audio(path: str | Path, samples: ArrayLike, rate: int) -> None:
    """Write `samples`, `[time]`, as a 16-bit WAV file. What lies outside -1 to 1 is clipped."""
    samples, rate = np.asarray(samples, np.float32), _checked_rate(rate, str(path))
    if samples.ndim != 1 or np.isnan(samples).any():
        raise ValueError(
            f"{path}: samples must be one row of numbers, got shape {samples.shape} with "
            f"{np.isnan(samples).sum()} NaN."
        )
    levels = np.round(samples.clip(-1, 1 - FINEST_STEP) / FINEST_STEP).astype(np.int16)
    with replacing(path) as file, wave.open(file, "wb") as sound:
        sound.setnchannels(1)
        sound.setsampwidth(levels.itemsize)
        sound.setframerate(rate)
        sound.writeframes(levels.tobytes())


def audio_files(path: str | Path) -> list[Path]:
    """The sound files in a folder, as `files_below` finds them. A file stands for itself."""
    path = Path(path)
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise FileNotFoundError(f"{path}: expected a sound file or a folder of them, but it does not exist.")
    if not (files := files_below(path, SUFFIXES, beside=".txt", expected=CHAPTER_SUFFIX)):
        raise ValueError(f"{path}: expected sound files, such as .wav, .flac, .ogg, .mp3 or .m4a, got none.")
    return files


@contextlib.contextmanager
def _opened(file: BinaryIO, name: str) -> Iterator["AudioStream"]:
    """The sound track that a player would choose. The decoder's faults are reported under `name`."""
    av = require("av", extra="audio")
    only_this_file = {"protocol_whitelist": "none"}  # a playlist could name other files, or addresses
    try:
        with av.open(file, "r", options=only_this_file) as container:
            stream = container.streams.best("audio")
            if stream is None or stream.codec_context is None:
                raise ValueError(f"{name}: expected sound, but the file has no sound track. Remove it.")
            if (tracks := len(container.streams.audio)) > 1:
                warn_left_out(f"{name}: of its {tracks} sound tracks, only the main one is read.")
            yield stream
    except (av.FFmpegError, OSError) as error:  # in a damaged file FFmpeg may seek to before the start
        raise ValueError(
            f"{name}: expected a sound file, but it is empty, damaged, or joined from streams of different "
            f"formats ({error.strerror}). Copy or export it again."
        ) from error


def _packets(stream: "AudioStream") -> Iterator["Packet"]:
    return stream.container.demux(stream)  # type: ignore[attr-defined]


def _frames(stream: "AudioStream", name: str) -> Iterator["AudioFrame"]:
    """As in a player, a packet that is not sound does not end the file: it may be a tag between two parts."""
    av = require("av", extra="audio")
    size, seconds, gaps = 0, 0.0, []
    for packet in _packets(stream):
        try:
            frames = stream.decode(packet)
        except av.FFmpegError:
            gaps.append((seconds, packet.size))
            continue
        for frame in frames:
            size += frame.samples * frame.layout.nb_channels
            seconds += frame.samples / _checked_rate(frame.rate, name)
            _check_size(size, name)
            yield frame
    if gaps and size:
        skipped = sum(length for _, length in gaps)
        warn_left_out(f"{name}, from {gaps[0][0]:.3f} s: left out {skipped:,} bytes of damage or tags.")


def _parts(stream: "AudioStream", name: str) -> Iterator[tuple[np.ndarray, int]]:
    """Float32 `[time, channels]` and its rate. A file joined from others may change either on the way."""
    av = require("av", extra="audio")
    forms = itertools.groupby(_frames(stream, name), lambda f: (f.rate, f.layout.name, f.format.name))
    for (rate, *_), frames in forms:
        to_float = av.AudioResampler(format="flt")
        blocks = [
            block.to_ndarray().reshape(block.samples, -1)
            for frame in frames
            for block in to_float.resample(frame)
        ]
        yield np.concatenate(blocks), rate


def _mono(channels: np.ndarray, rate: int, name: str, dequantize: bool) -> np.ndarray:
    if not (in_range := (np.abs(channels) <= LOUDEST).all(axis=1)).all():
        first = in_range.argmin()
        raise ValueError(
            f"{name}, at {first / rate:.3f} s: samples must be finite and near -1 to 1, "
            f"got {np.abs(channels[first]).max():g}. Export it again."
        )
    return (_dequantized(channels) if dequantize else channels).mean(axis=1)


def _declared_seconds(stream: "AudioStream") -> float:
    """0 if the file does not say."""
    return 0.0 if stream.container.format.name in GUESSED_LENGTHS else _seconds(stream.duration, stream)


def _seconds(duration: int | None, stream: "AudioStream") -> float:
    return float((duration or 0) * (stream.time_base or 0))


def _check_size(size: int, name: str) -> None:
    if size > MOST_SAMPLES:
        raise ValueError(
            f"{name}: a file may have {MOST_SAMPLES:,} samples over all channels, got {size:,} or more. "
            "Split it."
        )


def _checked_rate(rate: int, name: str) -> int:
    if rate not in RATES:
        raise ValueError(f"{name}: the rate must be a whole {RATES[0]:,} to {RATES[-1]:,} Hz, got {rate}.")
    return int(rate)


def _dequantized(channels: np.ndarray) -> np.ndarray:
    """Add uniform noise as wide as the least gap between levels: a 16-bit file may hold 8-bit sound."""
    gaps = [np.diff(np.unique(channel)) for channel in channels.T]
    steps = np.array([gap.min() if len(gap) else 0 for gap in gaps], np.float32)
    noise = np.random.default_rng(zlib.crc32(channels.data)).random((len(channels), 1), np.float32) - 0.5
    return channels + noise * steps.clip(FINEST_STEP, COARSEST_STEP)


def _resampled(samples: np.ndarray, source: int, rate: int) -> np.ndarray:
    if rate == source:
        return samples
    from scipy.signal import resample_poly  # slow to import

    return resample_poly(samples, rate, source).astype(np.float32)
