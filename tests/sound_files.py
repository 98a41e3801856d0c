"""Sound files in any format, for the readers' tests."""

import io

import av
import numpy as np


def encoded(samples, kind="wav", codec="pcm_s16le", rate=8_000, **tags):
    """The bytes of a file of `samples`, `[time]` or `[time, 2]`."""
    samples, file = np.asarray(samples, np.float32), io.BytesIO()
    layout = "mono" if samples.ndim == 1 else "stereo"
    frame = av.AudioFrame.from_ndarray(samples.reshape(1, -1), format="flt", layout=layout)
    frame.rate, frame.pts = rate, 0
    with av.open(file, "w", format=kind) as container:
        container.metadata.update(tags)
        stream = container.add_stream(codec, rate=rate, layout=layout, options={"strict": "experimental"})
        container.mux(stream.encode(frame) + stream.encode(None))
    return file.getvalue()
