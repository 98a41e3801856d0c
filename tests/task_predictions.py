"""What each task's model predicts for fixed inputs, to compare one version of seqjax with another."""

import jax
import numpy as np

from seqjax.tasks import cloze, music, protein, speech, tag, text, waveform
from seqjax.tasks.waveform.model import cut
from seqjax.train import load_model

SOUND = (0.3 * np.sin(np.arange(2_400) * 0.3) * np.hanning(2_400)).astype(np.float32)


def next_step(model, inputs):
    return jax.jit(lambda x: model(None, x)[1])(inputs)


def of_filler(model):
    return np.exp(model.guess(model.characters.encode("the cat sat")[None], np.array([[0, 5]])))


def of_tagger(model):
    [batch] = model.encode([["the", "cat", "sat"], ["a", "zebra", "ran"]]).batches()
    return np.asarray(jax.jit(lambda batch: model(batch)[0])(batch))[batch["sentence_ids"] >= 0]


def of_composer(model):
    return next_step(model, np.eye(88, dtype=bool)[None, 40:44])


def of_writer(model):
    return next_step(model, model.characters.encode("the cat?")[None])


def of_synthesizer(model):
    return model.score(cut([SOUND], model.mean, model.scale))


def of_recognizer(model):
    steps = np.sin(np.arange(5 * model.stride * 40, dtype=np.float32)).reshape(1, 5, -1)
    return jax.jit(lambda steps: model(steps, np.array([5])))(steps)


def of_predictor(model):
    return model.log_probabilities(["MKVLAAGX"])[0]


MODELS = {
    "cloze": (cloze.Filler, of_filler),
    "tag": (tag.Tagger, of_tagger),
    "tag-crf": (tag.Tagger, of_tagger),
    "music": (music.Composer, of_composer),
    "music-best": (music.Composer, of_composer),
    "text-markov": (text.Writer, of_writer),
    "text-window": (text.Writer, of_writer),
    "text-gru": (text.Writer, of_writer),
    "waveform": (waveform.Synthesizer, of_synthesizer),
    "speech": (speech.Recognizer, of_recognizer),
    "protein-window": (protein.Predictor, of_predictor),
    "protein-delayed": (protein.Predictor, of_predictor),
}


def predictions(folder, name):
    model_class, predict = MODELS[name]
    return np.asarray(predict(load_model(folder / f"{name}.npz", model_class)))
