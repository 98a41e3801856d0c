"""Log-mel spectra, the usual input of a speech recogniser."""

import functools

import numpy as np
from numpy.typing import ArrayLike

QUIETEST = 1e-10  # a band's least energy, so that silence has a logarithm
BLOCK = 2_048  # frames transformed at a time, so that a long recording needs little more than its result


def log_mel(
    samples: ArrayLike, rate: int, *, bands: int = 40, window: float = 0.025, hop: float = 0.010
) -> np.ndarray:
    """The log energy in mel bands of `samples`, `[time]`, as float32 `[frames, bands]`.

        y[t, b] = log max(sum_k F[k, b] |DFT(hann * frame t)[k]|^2, 1e-10)

    Frame `t` is `window` seconds centred on `t * hop` seconds, both rounded to whole samples, with zeros
    beyond the ends. The filters F are triangles of height 1, evenly spaced in mel = 2595 log10(1 + f / 700)
    from 0 to `rate / 2`.

    >>> tone = np.sin(2 * np.pi * 1_000 * np.arange(8_000) / 8_000)
    >>> spectra = log_mel(tone, 8_000)
    >>> spectra.shape, int(spectra[50].argmax())
    ((101, 40), 18)
    """
    samples = np.asarray(samples, np.float32)
    width, stride = round(window * rate), round(hop * rate)
    if samples.ndim != 1:
        raise ValueError(f"samples must be one channel, [time], got shape {samples.shape}. Average them.")
    if min(width, stride, bands) < 1:
        raise ValueError(
            f"window and hop are in seconds and must each hold a sample, and bands must be positive; "
            f"got {window=}, {hop=} and {bands=} at {rate} Hz."
        )
    size = 1 << (width - 1).bit_length()
    padded = np.pad(samples, (width // 2, width - width // 2))
    frames = np.lib.stride_tricks.sliding_window_view(padded, width)[::stride]
    hann, filters = np.hanning(width + 1)[:-1].astype(np.float32), _mel_filters(rate, size, bands)
    energies = [
        np.abs(np.fft.rfft(frames[start : start + BLOCK] * hann, size)) ** 2 @ filters
        for start in range(0, len(frames), BLOCK)
    ]
    return np.log(np.maximum(np.concatenate(energies), QUIETEST))


@functools.lru_cache(maxsize=8)
def _mel_filters(rate: int, size: int, bands: int) -> np.ndarray:
    """`[size // 2 + 1, bands]`. Even steps in mel are even steps in log(f + 700)."""
    edges = np.geomspace(700, 700 + rate / 2, bands + 2) - 700
    frequencies = np.fft.rfftfreq(size, 1 / rate)
    triangles = [np.interp(frequencies, edges[band : band + 3], [0, 1, 0]) for band in range(bands)]
    return np.stack(triangles, axis=1).astype(np.float32)
