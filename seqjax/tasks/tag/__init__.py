"""`seqjax tag`."""

from seqjax.tasks.tag.model import Tagger
from seqjax.tasks.tag.options import Options
from seqjax.tasks.tag.task import Tag

__all__ = ["Options", "Tagger", "run"]

run = Tag.run
