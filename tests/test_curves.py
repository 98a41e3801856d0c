import io

from matplotlib.figure import Figure

from seqjax.tasks.curves import Measures, draw_curves
from seqjax.train import History


def test_the_axes_name_the_loss_and_the_score(monkeypatch):
    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: figures.append(figure))
    draw_curves({"gru": History([2.0, 1.0], [0.5, 0.7], 1)}, Measures("nats a word", "F1"), io.BytesIO())
    labels = [(axes.get_title(), axes.get_ylabel()) for axes in figures[0].axes]
    assert labels == [("Training", "nats a word"), ("Validation", "F1")]
