"""The data of `seqjax speech`, split for training, validation and the test."""

import unicodedata
from typing import NamedTuple

from seqjax.data import Recording, Splits, read_recordings, split_recordings
from seqjax.tasks.sounds import fsdd
from seqjax.tasks.speech.corpus import check_learnable
from seqjax.tasks.speech.inputs import spoken_strings
from seqjax.tasks.speech.options import Options


class Utterances(NamedTuple):
    """The splits without the speaker held out, and the utterances to score in the end, by name."""

    splits: Splits
    tests: dict[str, list[Recording]]


def choose_splits(options: Options) -> Utterances:
    if options.data == "fsdd":
        splits = fsdd()
    else:
        recordings = read_recordings(str(options.data), transcripts=True)
        for recording in recordings:
            check_learnable(recording, options.units)
        splits = split_recordings(recordings, str(options.data))
    tests = {"test": splits.test}
    if options.hold_out is not None:
        splits, stranger = leave_out(splits, unicodedata.normalize("NFC", options.hold_out))
        tests = {"test": stranger} | ({"other_speakers": splits.test} if splits.test else {})
    if options.data == "fsdd":
        splits = splits._replace(validation=spoken_strings(splits.validation))
        tests = {name: spoken_strings(recordings) for name, recordings in tests.items()}
    return Utterances(splits, tests)


def leave_out(splits: Splits, speaker: str) -> tuple[Splits, list[Recording]]:
    """The splits without `speaker`, and all of that speaker's recordings."""
    speakers = sorted({r.speaker for split in splits for r in split} - {""})
    if speaker not in speakers:
        known = ", ".join(speakers) or "none: give each a sub-folder, or name it in a manifest"
        raise ValueError(f"--hold-out must be one of the speakers ({known:.300}), got {speaker!r}.")
    rest = Splits(*([r for r in split if r.speaker != speaker] for split in splits))
    if not (rest.training and rest.validation):
        raise ValueError(f"Without {speaker}, training or validation has no recordings. Add other speakers'.")
    return rest, [r for split in splits for r in split if r.speaker == speaker]
