"""`seqjax music`."""

from seqjax.tasks.music.model import Composer
from seqjax.tasks.music.options import Options
from seqjax.tasks.music.task import Music

__all__ = ["Composer", "Options", "run"]

run = Music.run
