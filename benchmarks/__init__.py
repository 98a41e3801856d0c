"""Times seqjax beside its peers: `python -m benchmarks --help`."""
