"""`seqjax cloze`."""

from seqjax.tasks.cloze.model import Filler
from seqjax.tasks.cloze.options import Options
from seqjax.tasks.cloze.task import Cloze

__all__ = ["Filler", "Options", "run"]

run = Cloze.run
