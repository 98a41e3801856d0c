"""The subcommands of `seqjax`. Each module has `Options` and `run`, and doubles as an example."""
