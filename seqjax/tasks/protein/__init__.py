"""`seqjax protein`."""

from seqjax.tasks.protein.model import Predictor
from seqjax.tasks.protein.options import Options
from seqjax.tasks.protein.task import Structure

__all__ = ["Options", "Predictor", "run"]

run = Structure.run
