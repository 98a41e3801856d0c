"""`seqjax speech`."""

from seqjax.tasks.speech.model import Recognizer
from seqjax.tasks.speech.options import Options
from seqjax.tasks.speech.task import Speech

__all__ = ["Options", "Recognizer", "run"]

run = Speech.run
