"""`check_cell` runs the properties that the built-in cells have on a cell of your own."""

from seqjax.testing.properties import check_cell

__all__ = ["check_cell"]
