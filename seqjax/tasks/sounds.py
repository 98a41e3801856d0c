"""What `seqjax speech` and `seqjax waveform` share: where their recordings come from."""

import dataclasses
import zlib
from pathlib import Path

from seqjax.data import Splits, read_fsdd
from seqjax.tasks.options import TaskOptions, named_files


@dataclasses.dataclass(frozen=True, kw_only=True)
class SoundOptions(TaskOptions):
    data: str | None = None
    """fsdd, your own folder of sound files, or a CSV, TSV or JSON Lines manifest of their paths."""

    def check(self) -> None:
        super().check()
        if self.data and self.data != "fsdd" and not Path(self.data).exists():
            raise ValueError(f"--data must be fsdd, a folder of sound files or a manifest, got {self.data}.")


def fsdd(*, dequantize: bool = False) -> Splits:
    return read_fsdd(named_files("fsdd")["recordings"], dequantize=dequantize)


def fingerprint(splits: Splits) -> list:
    """What `--resume` compares."""
    return [[(zlib.crc32(r.samples.data), r.transcript) for r in split] for split in splits]
