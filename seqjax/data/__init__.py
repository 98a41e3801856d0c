"""Readers, data sets, vocabularies and batching. NumPy only: nothing here imports JAX."""

from seqjax.data.batching import Bucket, Packing, bucket_batches, bucket_length, pack, pad
from seqjax.data.conllu import Sentence, read_conllu, write_conllu
from seqjax.data.datasets import DATASETS, dataset_files
from seqjax.data.files import read_text, replacing
from seqjax.data.vocabulary import Vocabulary

__all__ = [
    "DATASETS",
    "Bucket",
    "Packing",
    "Sentence",
    "Vocabulary",
    "bucket_batches",
    "bucket_length",
    "dataset_files",
    "pack",
    "pad",
    "read_conllu",
    "read_text",
    "replacing",
    "write_conllu",
]
