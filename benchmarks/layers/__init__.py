"""Whole sequence-mixing layers beside those of other packages, and the page docs/layer_speed.md."""
