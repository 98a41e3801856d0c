"""A step as expressions on flat vectors: the form from which every kernel is built."""
