"""`seqjax waveform`."""

from seqjax.tasks.waveform.model import Synthesizer
from seqjax.tasks.waveform.options import Options
from seqjax.tasks.waveform.task import Waveform

__all__ = ["Options", "Synthesizer", "run"]

run = Waveform.run
