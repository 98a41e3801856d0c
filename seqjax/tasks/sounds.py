"""What `seqjax speech` and `seqjax waveform` share: where their recordings come from."""

import dataclasses
import zlib
from pathlib import Path

from seqjax.data import DATASETS, dataset_files
from seqjax.data.recordings import Splits, read_fsdd
from seqjax.tasks.runs import TaskOptions
from seqjax.tasks.terminal import note


@dataclasses.dataclass(frozen=True, kw_only=True)
class SoundOptions(TaskOptions):
    data: str | None = None
    """fsdd, or your own folder of WAV, FLAC or Ogg files."""
    model: Path | None = None
    """An earlier run's folder, or one of its .npz models: use it without training."""

    def check(self) -> None:
        super().check()
        if bool(self.data) == bool(self.model):
            raise ValueError(
                f"Give exactly one of --data and --model, got {'both' if self.data else 'none'}."
            )
        if self.data and self.data != "fsdd" and not Path(self.data).exists():
            raise ValueError(f"--data must be fsdd or a folder of sound files, got {self.data}.")


def fsdd(*, dequantize: bool = False) -> Splits:
    note(DATASETS["fsdd"].credit)
    return read_fsdd(dataset_files("fsdd")["recordings"], dequantize=dequantize)


def fingerprint(splits: Splits) -> list:
    """What `--resume` compares."""
    return [[(zlib.crc32(r.samples.data), r.transcript) for r in split] for split in splits]
