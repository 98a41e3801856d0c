"""Readers, data sets, vocabularies and batching. NumPy only: nothing here imports JAX."""

from seqjax.data.audio import FINEST_STEP, Audio, audio_files, read_audio, write_audio
from seqjax.data.batching import Bucket, Packing, bucket_batches, bucket_length, pack, pad
from seqjax.data.clips import Clip, find_clips, read_transcript
from seqjax.data.clocks import Clock
from seqjax.data.columns import read_columns
from seqjax.data.conllu import Sentence, read_conllu, write_conllu
from seqjax.data.datasets import DATASETS, dataset_files
from seqjax.data.entities import Entity, EntityScore, entity_scores, entity_tags, find_entities, is_entity_tag
from seqjax.data.files import read_text, replacing
from seqjax.data.folders import files_below
from seqjax.data.left_out import LeftOutWarning, warn_of_files
from seqjax.data.music import KEYS, read_midi, read_piano_rolls, write_midi
from seqjax.data.pairs import Pair, read_pairs, write_pairs
from seqjax.data.proteins import AMINO_ACIDS, STRUCTURES, Protein, read_named_proteins, read_proteins
from seqjax.data.recordings import (
    Recording,
    Splits,
    read_clips,
    read_fsdd,
    read_recordings,
    split_recordings,
)
from seqjax.data.series import Series, Table, read_series
from seqjax.data.spectra import QUIETEST, log_mel
from seqjax.data.vectors import WordVectors, read_vectors
from seqjax.data.vocabulary import Vocabulary
from seqjax.data.windows import Window, windows

__all__ = [
    "AMINO_ACIDS",
    "DATASETS",
    "FINEST_STEP",
    "KEYS",
    "QUIETEST",
    "STRUCTURES",
    "Audio",
    "Bucket",
    "Clip",
    "Clock",
    "Entity",
    "EntityScore",
    "LeftOutWarning",
    "Packing",
    "Pair",
    "Protein",
    "Recording",
    "Sentence",
    "Series",
    "Splits",
    "Table",
    "Vocabulary",
    "Window",
    "WordVectors",
    "audio_files",
    "bucket_batches",
    "bucket_length",
    "dataset_files",
    "entity_scores",
    "entity_tags",
    "files_below",
    "find_clips",
    "find_entities",
    "is_entity_tag",
    "log_mel",
    "pack",
    "pad",
    "read_audio",
    "read_clips",
    "read_columns",
    "read_conllu",
    "read_fsdd",
    "read_midi",
    "read_named_proteins",
    "read_pairs",
    "read_piano_rolls",
    "read_proteins",
    "read_recordings",
    "read_series",
    "read_text",
    "read_transcript",
    "read_vectors",
    "replacing",
    "split_recordings",
    "warn_of_files",
    "windows",
    "write_audio",
    "write_conllu",
    "write_midi",
    "write_pairs",
]
