"""Readers, data sets, vocabularies and batching. NumPy only: nothing here imports JAX."""

from seqjax.data.audio import Audio, read_audio, write_audio
from seqjax.data.batching import Bucket, Packing, bucket_batches, bucket_length, pack, pad
from seqjax.data.conllu import Sentence, read_conllu, write_conllu
from seqjax.data.datasets import DATASETS, dataset_files
from seqjax.data.files import read_text, replacing
from seqjax.data.music import read_midi, read_piano_rolls, write_midi
from seqjax.data.proteins import Protein, read_proteins
from seqjax.data.spectra import log_mel
from seqjax.data.vocabulary import Vocabulary
from seqjax.data.windows import Window, windows

__all__ = [
    "DATASETS",
    "Audio",
    "Bucket",
    "Packing",
    "Protein",
    "Sentence",
    "Vocabulary",
    "Window",
    "bucket_batches",
    "bucket_length",
    "dataset_files",
    "log_mel",
    "pack",
    "pad",
    "read_audio",
    "read_conllu",
    "read_midi",
    "read_piano_rolls",
    "read_proteins",
    "read_text",
    "replacing",
    "windows",
    "write_audio",
    "write_conllu",
    "write_midi",
]
