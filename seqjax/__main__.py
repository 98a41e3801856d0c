"""The `seqjax` command: one subcommand a task. A task, and JAX with it, is imported once it is chosen."""

import importlib
import sys
from collections.abc import Callable, Sequence

import tyro

from seqjax.tasks.terminal import plain_warnings, printable

TASKS = {
    "cloze": "Fill in masked characters with a forward and a bidirectional LSTM.",
    "tag": "Tag parts of speech, or find entities, with a word and character BiLSTM.",
    "translate": "Turn one text into another with an attention decoder, from tab-separated pairs.",
    "forecast": "Forecast the time series of a CSV or Parquet table, with intervals.",
    "music": "Model polyphonic music one step ahead, and sample it to MIDI.",
    "text": "Compare Markov, window and recurrent models of a text's characters, and sample from them.",
    "waveform": "Model raw audio with a Gaussian mixture on a tanh RNN, a GRU and an LSTM.",
    "speech": "Transcribe speech with a log-mel BiLSTM and CTC.",
    "protein": "Compare window, forward, delayed and bidirectional models of secondary structure.",
}


def main(args: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit status."""
    args = sys.argv[1:] if args is None else list(args)
    name = tyro.extras.subcommand_cli_from_dict(
        {name: _choice(name) for name in TASKS},
        prog="seqjax",
        description="Train recurrent sequence models. For a task's options, run: seqjax TASK --help",
        args=args[:1] or ["--help"],
    )
    try:
        task = importlib.import_module(f"seqjax.tasks.{name}")
        flags = [tyro.conf.FlagCreatePairsOff]
        options = tyro.cli(task.Options, prog=f"seqjax {name}", args=args[1:], config=flags)
        options.check()
        with plain_warnings():
            if options.processes is None:
                task.run(options)
            else:
                importlib.import_module("seqjax.tasks.several_hosts").run_on_hosts(task.run, options)
    except (ValueError, OSError, FloatingPointError, ImportError) as error:
        print(f"seqjax {name}: {printable(str(error))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print(
            f"seqjax {name}: interrupted. To continue, add --resume and --out with its folder.",
            file=sys.stderr,
        )
        return 130
    return 0


def _choice(name: str) -> Callable[[], str]:
    """A stand-in for a task, which gives its summary to the help and its name to `main`."""

    def choose() -> str:
        return name

    choose.__doc__ = TASKS[name]
    return choose


if __name__ == "__main__":
    sys.exit(main())
