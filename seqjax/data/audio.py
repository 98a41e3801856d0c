"""Sound files, read as mono float32 at any rate. Needs the extra `audio`."""

import contextlib
import io
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from seqjax.data.files import files_below, replacing
from seqjax.extras import require

SUFFIXES = ".wav", ".flac", ".ogg", ".opus"
MOST_SAMPLES = 2**27  # in one file, over all channels: 25 minutes of a CD
RATES = range(1_000, 768_001)
LOUDEST = 2.0**31  # float files may be scaled like integers
FINEST_STEP, COARSEST_STEP = 2.0**-15, 2.0**-7  # between the levels of 16 bits, and of 8
UNKNOWN_SIZE = 0x7FFF0000  # a recorder that writes to a pipe declares about 2 or 4 GB


class Audio(NamedTuple):
    """One channel of sound."""

    samples: np.ndarray  # float32 [time], with full scale at 1
    rate: int  # samples a second


def read_audio(path: str | Path, rate: int | None = None, *, dequantize: bool = False) -> Audio:
    """Read a WAV, FLAC or Ogg file of any sample type, with its channels averaged.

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
    with _opened(file, name) as sound:
        source = sound.samplerate
        rate = source if rate is None else _checked_rate(rate, name)
        _check_size(sound.frames * rate // source, name)
        channels = sound.read(dtype="float32", always_2d=True)
    if not (in_range := (np.abs(channels) <= LOUDEST).all(axis=1)).all():
        first = in_range.argmin()
        raise ValueError(
            f"{name}, at {first / source:.3f} s: samples must be finite and near -1 to 1, "
            f"got {np.abs(channels[first]).max():g}. Export it again."
        )
    samples = (_dequantized(channels) if dequantize else channels).mean(axis=1)
    return Audio(_resampled(samples, source, rate), rate)


def audio_header(path: str | Path) -> tuple[float, int]:
    """A file's length in seconds and its rate, without decoding it."""
    with open(path, "rb") as file, _opened(file, str(path)) as sound:
        return sound.frames / sound.samplerate, sound.samplerate


def write_audio(path: str | Path, samples: ArrayLike, rate: int) -> None:
    """Write `samples`, `[time]`, as a 16-bit WAV file. What lies outside -1 to 1 is clipped."""
    samples = np.asarray(samples, np.float32)
    if samples.ndim != 1 or np.isnan(samples).any():
        raise ValueError(
            f"{path}: samples must be one row of numbers, got shape {samples.shape} with "
            f"{np.isnan(samples).sum()} NaN."
        )
    encoded = io.BytesIO()  # libsndfile would swallow the error of a full disk
    _soundfile().write(encoded, samples.clip(-1, 1), _checked_rate(rate, str(path)), "PCM_16", format="WAV")
    with replacing(path) as file:
        file.write(encoded.getbuffer())


def audio_files(path: str | Path) -> list[Path]:
    """The sound files in a folder and below it, in order, without hidden ones. A file stands for itself."""
    path = Path(path)
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise FileNotFoundError(f"{path}: expected a sound file or a folder of them, but it does not exist.")
    if not (files := files_below(path, SUFFIXES)):
        raise ValueError(f"{path}: expected files that end in {', '.join(SUFFIXES)}, got none. Convert them.")
    return files


def _soundfile() -> Any:
    return require("soundfile", extra="audio")


@contextlib.contextmanager
def _opened(file: BinaryIO, name: str) -> Iterator[Any]:
    """A `SoundFile` that is complete and holds sound, and whose faults are reported under `name`."""
    soundfile = _soundfile()
    if not file.read(1):
        raise ValueError(f"{name}: expected sound, but the file is empty. Copy it again, or remove it.")
    file.seek(0)
    try:
        with soundfile.SoundFile(file, "r") as sound:
            if _is_truncated(sound.extra_info):
                raise ValueError(
                    f"{name}, at {sound.frames / sound.samplerate:.3f} s: the file is cut short. "
                    "Copy or export it again."
                )
            if not sound.frames:
                raise ValueError(f"{name}: expected sound, but the file has no samples. Remove it.")
            _checked_rate(sound.samplerate, name)
            _check_size(sound.frames * sound.channels, name)
            yield sound
    except soundfile.LibsndfileError as error:
        raise ValueError(
            f"{name}: expected a complete WAV, FLAC or Ogg file ({error.error_string.rstrip('.')}). "
            "Copy or export it again."
        ) from error


def _is_truncated(log: str) -> bool:
    """libsndfile reads what is left of a WAV or Ogg file, and only its log tells that more was promised."""
    if sizes := re.search(r"^data : (\d+) \(should be (\d+)\)", log, re.MULTILINE):
        return int(sizes[2]) < int(sizes[1]) < UNKNOWN_SIZE
    return "lacks an end-of-stream bit" in log or "Junk after the last page" in log


def _check_size(size: int, name: str) -> None:
    if size > MOST_SAMPLES:
        raise ValueError(
            f"{name}: a file may have {MOST_SAMPLES:,} samples over all channels, got {size:,}. Split it."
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
