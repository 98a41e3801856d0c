"""The options of `seqjax waveform`."""

import dataclasses

from seqjax.tasks.sounds import SoundOptions

LONGEST_SAMPLE = 60


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(SoundOptions):
    """Compare Chung et al.'s models of raw sound, and write a sample of the best to OUT/sample.wav."""

    seconds: float = 2.0
    """The length of the sample."""

    def check(self) -> None:
        super().check()
        if not 0 < self.seconds <= LONGEST_SAMPLE:
            raise ValueError(f"--seconds must be above 0 and at most {LONGEST_SAMPLE}, got {self.seconds}.")
