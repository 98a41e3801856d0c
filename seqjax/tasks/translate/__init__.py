"""`seqjax translate`."""

from seqjax.tasks.translate.model import Translator
from seqjax.tasks.translate.options import Options
from seqjax.tasks.translate.task import Translate

__all__ = ["Options", "Translator", "run"]

run = Translate.run
