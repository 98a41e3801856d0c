"""`seqjax forecast`."""

from seqjax.tasks.forecast.model import Forecaster
from seqjax.tasks.forecast.options import Options
from seqjax.tasks.forecast.task import Forecast

__all__ = ["Forecaster", "Options", "run"]

run = Forecast.run
