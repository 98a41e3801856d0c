"""`seqjax tag`: train a tagger of parts of speech or of entities, or tag a file with a saved one."""

import zlib
from pathlib import Path

from seqjax.data import Sentence, read_vectors, replacing, write_conllu
from seqjax.tasks.curves import Measures
from seqjax.tasks.driver import Task
from seqjax.tasks.options import credit
from seqjax.tasks.runs import Run
from seqjax.tasks.tag import scoring
from seqjax.tasks.tag.formats import format_of, read_lines, read_sentences, split_words
from seqjax.tasks.tag.model import Tagger
from seqjax.tasks.tag.options import Options
from seqjax.tasks.tag.pretrained import MOST_WORDS, Pretrained
from seqjax.tasks.tag.splits import Sentences, choose_files, read_splits, warn_of_repeats
from seqjax.tasks.tag.training import learn
from seqjax.tasks.terminal import note, show

TAGGED = {"conllu": "test.conllu", "conll": "test.conll", "text": "test.conll"}  # by the test file's format


class Tag(Task[Options, Sentences, Tagger]):
    name, model_class, outputs = "tag", Tagger, tuple(TAGGED.values())

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.files = choose_files(options)
        self.needs_folder = "test" in self.files
        self.pretrained: Pretrained | None = None
        self.test: list[Sentence] = []
        self.lines: list[str] = []  # of plain text, which is split once the model's words are known
        if "test" in self.files:
            self._read_test(self.files["test"])

    def _read_test(self, path: Path) -> None:
        self.format = format_of(path)
        if self.format != "text":
            self.test = read_sentences(path)
            if scoring.are_entity_tags(scoring.labels_of(self.test)):
                scoring.check_entity_tags(self.test, path)
            return
        self.lines = read_lines(path)
        if not self.options.model:
            raise ValueError(
                f"{path}, line 1: in training, --test needs a word on each line, got {self.lines[0][:60]!r}. "
                "Tag plain text afterwards, with --model."
            )

    def read(self) -> Sentences:
        credit(self.options.data)
        data = read_splits(self.files)
        warn_of_repeats(data, self.test)
        if self.options.vectors:
            self.pretrained = Pretrained.of(read_vectors(self.options.vectors, max_words=MOST_WORDS))
            _check_coverage(self.pretrained, data.training, self.options.vectors)
        return data

    def fingerprint(self, data: Sentences) -> object:
        parts: list[object] = [[(s.words, s.tags, s.fine_tags) for s in part] for part in data]
        if self.pretrained:
            parts += [self.pretrained.words.tokens, zlib.crc32(self.pretrained.table[...].tobytes())]
        return parts

    def train(self, data: Sentences, folder: Run) -> Tagger:
        tagger, metrics = learn(data, self.pretrained, self.options, folder)
        folder.keep("tagger")
        metric = "entity F1" if tagger.scheme else "accuracy"
        folder.record(metric=metric, **metrics)
        show(f"{'validation ' + metric:<20} {metrics['validation']:.2%}")
        show(f"model                {folder.path / 'model.npz'}")
        return tagger

    def measures(self, model: Tagger) -> Measures:
        return Measures("nats a word, with the second output's", "entity F1" if model.scheme else "accuracy")

    def use(self, model: Tagger, folder: Run) -> None:
        """Write the test file with its predicted tags, and score them if it had labels."""
        if "test" not in self.files:
            return
        path = folder.path / TAGGED[self.format]
        if self.lines:
            _tag_text(model, self.lines, path)
        else:
            tags = model.tag([sentence.words for sentence in self.test])
            write_conllu(path, map(Sentence.with_tags, self.test, tags))
            _report(model, tags, self.test, folder)
        show(f"tagged file          {path}")


def _check_coverage(pretrained: Pretrained, training: list[Sentence], path: Path) -> None:
    share = (pretrained.ids(word for sentence in training for word in sentence.words) > 0).mean()
    if not share:
        raise ValueError(f"{path}: expected vectors of the training words, got none. Is it their language?")
    note(f"{len(pretrained.words) - 1:,} vectors of {pretrained.size} cover {share:.1%} of the training text")


def _tag_text(model: Tagger, lines: list[str], path: Path) -> None:
    sentences = split_words(lines, model.words)
    with replacing(path) as file:
        for words, tags in zip(sentences, model.tag(sentences), strict=True):
            rows = (f"{word}\t{tag}\n" for word, tag in zip(words, tags, strict=True))
            file.write(f"{''.join(rows)}\n".encode())


def _report(model: Tagger, tags: scoring.Tags, sentences: list[Sentence], folder: Run) -> None:
    labels = scoring.labels_of(sentences)
    if not labels:
        show("test score           none: the file has no labels")
    elif scoring.are_entity_tags(labels) != model.finds_entities:
        show("test score           none: of the model's tags and the file's, only one set marks entities")
    elif model.finds_entities:
        total, by_type = scoring.entity_f1(tags, sentences)
        types = {name: score._asdict() for name, score in by_type.items()}
        folder.record(metric="entity F1", test=total.f1, precision=total.precision, recall=total.recall)
        folder.record(types=types)
        show(f"test entity F1       {total.f1:.2%}", *scoring.table(total, by_type))
    else:
        score = scoring.accuracy(tags, sentences)
        folder.record(metric="accuracy", test=score)
        show(f"test accuracy        {score:.2%}")
