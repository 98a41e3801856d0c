"""`seqjax protein`: Schuster and Paliwal's (1997) ways to use future context, on secondary structure."""

from typing import Any

from flax import nnx

from seqjax.tasks.curves import Measures
from seqjax.tasks.driver import Task
from seqjax.tasks.options import credit
from seqjax.tasks.protein.model import Predictor
from seqjax.tasks.protein.options import Options
from seqjax.tasks.protein.recipes import FOR_LITTLE, recipe_for
from seqjax.tasks.protein.splits import Folds, assign_folds, read_split, without_copies
from seqjax.tasks.protein.training import learn, q3
from seqjax.tasks.runs import Run
from seqjax.tasks.terminal import show, warn_if_seen

KINDS = "window", "forward", "delayed", "bidirectional"


class Structure(Task[Options, Folds, Predictor]):
    name, model_class = "protein", Predictor

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.test = read_split("test", options)
        self.labelled = [protein for _, protein in self.test if protein.structure]

    def read(self) -> Folds:
        credit(self.options.data)
        training = [protein for _, protein in read_split("train", self.options)]
        if not all(protein.structure for protein in training):
            raise ValueError(
                f"{self.options.train}: --train needs each protein's structure after its residues, got none. "
                "Is it for --test?"
            )
        chains = [protein.residues for protein in training]
        seen = set(chains)
        warn_if_seen([protein.residues in seen for protein in self.labelled], "test proteins")
        return Folds(training, assign_folds(chains))

    def fingerprint(self, data: Folds) -> object:
        return data.proteins

    def train(self, data: Folds, folder: Run) -> Predictor:
        options, models, results = self.options, {}, {}
        members = int(data.folds.max()) + 1 if options.preset == "best" else 1
        recipe = recipe_for(sum(map(len, {protein.residues for protein in data.proteins})), options.preset)
        if folder.version == 1:  # such a run's checkpoints are of this recipe, whatever its data
            recipe = FOR_LITTLE
        if recipe.drops_copies:
            data = without_copies(data)
        for kind in KINDS:
            settings: dict[str, Any] = {"members": members, "kind": kind, "cell": options.cell or "lstm"}
            settings |= recipe.window if kind == "window" else recipe.recurrent
            model = Predictor(**settings, rngs=nnx.Rngs(options.seed))
            result = learn(model, settings, recipe, data, options, folder)
            score = q3(model, self.labelled) if self.labelled else None
            models[kind], results[kind] = model, {"test": score} | result

        chosen = folder.choose(results)
        show_comparison(results, chosen)
        return models[chosen]

    def measures(self, model: Predictor) -> Measures:
        return Measures("nats a residue", "nats a residue")

    def use(self, model: Predictor, folder: Run) -> None:
        if self.labelled and self.options.model:  # training has scored its models already
            score = q3(model, self.labelled)
            folder.record(test=score)
            show(f"test Q3 {score:.1%}")
        if self.test and not self.labelled:
            structures = model.predict([protein.residues for _, protein in self.test])
            for (name, protein), structure in zip(self.test, structures, strict=True):
                show(f">{name}", protein.residues, structure)
        if chain := "".join((self.options.sequence or "").split()).upper():
            show("", chain, *model.predict([chain]))


def show_comparison(results: dict[str, dict[str, Any]], chosen: str) -> None:
    show("", "                validation loss   test Q3")
    for kind, result in results.items():
        score = "none" if result["test"] is None else f"{result['test']:.1%}"
        remark = "  (chosen)" if kind == chosen else ""
        show(f"  {kind:<13} {result['validation']:15.4f} {score:>9}{remark}")
