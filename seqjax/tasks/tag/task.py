"""`seqjax tag`: train a part-of-speech tagger on CoNLL-U files, or tag a file with a saved one."""

import itertools

from seqjax.data import Sentence, read_conllu, write_conllu
from seqjax.tasks.driver import Task
from seqjax.tasks.options import credit
from seqjax.tasks.runs import Run
from seqjax.tasks.tag.model import Tagger
from seqjax.tasks.tag.options import Options
from seqjax.tasks.tag.splits import Sentences, choose_files, read_labelled, set_aside, warn_of_repeats
from seqjax.tasks.tag.training import accuracy, learn
from seqjax.tasks.terminal import show

TAGGED = "test.conllu"


class Tag(Task[Options, Sentences, Tagger]):
    name, model_class, outputs = "tag", Tagger, (TAGGED,)

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.files = choose_files(options)
        self.test = read_conllu(self.files["test"]) if "test" in self.files else []
        self.needs_folder = "test" in self.files

    def read(self) -> Sentences:
        credit(self.options.data)
        training = read_labelled(self.files["train"], "train")
        if "dev" in self.files:
            data = Sentences(training, read_labelled(self.files["dev"], "dev"))
        else:
            data = set_aside(training, self.files["train"])
        warn_of_repeats(data, self.test)
        return data

    def fingerprint(self, data: Sentences) -> object:
        return [[(s.words, s.tags, s.fine_tags) for s in part] for part in data]

    def train(self, data: Sentences, folder: Run) -> Tagger:
        tagger, metrics = learn(data.training, data.validation, self.options, folder)
        folder.keep("tagger")
        folder.record(**metrics)
        show(f"validation accuracy  {metrics['validation']:.2%}")
        show(f"model                {folder.path / 'model.npz'}")
        return tagger

    def use(self, model: Tagger, folder: Run) -> None:
        """Write the test file with its predicted tags, and score them if it had labels."""
        if not self.test:
            return
        tags = model.tag([sentence.words for sentence in self.test])
        write_conllu(folder.path / TAGGED, map(Sentence.with_tags, self.test, tags))
        score = accuracy(itertools.chain.from_iterable(tags), self.test)
        folder.record(test=score)
        show(f"test accuracy        {'none: the file has no labels' if score is None else f'{score:.2%}'}")
        show(f"tagged file          {folder.path / TAGGED}")
