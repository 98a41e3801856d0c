"""`seqjax text`."""

from seqjax.tasks.text.model import Writer
from seqjax.tasks.text.options import Options
from seqjax.tasks.text.task import Text

__all__ = ["Options", "Writer", "run"]

run = Text.run
