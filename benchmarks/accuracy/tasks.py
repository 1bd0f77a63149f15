"""Trained models, each with its task's own measure. None of these uses the gate's code."""

import difflib
import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from benchmarks.accuracy import data

ZOO = Path(".cache/zoo/models")
DETR_SIDE = 512


@dataclass(frozen=True)
class Task:
    export: str
    measure: str
    is_good: Callable[[float], bool]
    write_samples: Callable[[Path], str]  # Into a folder. Returns the path within it.
    feeds: Callable[[], list]
    score: Callable[[list, list, list], float]  # From the feeds, and each side's outputs.
    profile: str = ""


def texts(export):
    def write(folder):
        shutil.copy(ZOO / export / "tokenizer.json", folder / "tokenizer.json")
        (folder / "texts.txt").write_text("\n".join(data.prose()[0][:128]))
        return "texts.txt"

    return write


def tokens(export, count, more=lambda ids: {}):
    def feeds():
        saved = json.loads((ZOO / export / "tokenizer.json").read_text())
        tokenizer = Tokenizer.from_str(json.dumps(saved | {"padding": None, "truncation": None}))
        tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
        rows = (np.array([tokenizer.encode(text).ids]) for text in data.prose()[1][:count])
        return [{"input_ids": x, "attention_mask": np.ones_like(x)} | more(x) for x in rows]

    return feeds


def empty_cache(ids):
    names = (f"past_key_values.{n}.{kind}" for n in range(6) for kind in ("key", "value"))
    cache = dict.fromkeys(names, np.zeros((1, 12, 0, 64), np.float32))
    return cache | {"position_ids": np.arange(ids.size)[None]}


def images(name, side, views, count=None):
    def write(folder):
        made = data.pixels(data.photographs()[0], side, views)[:count]
        np.savez(folder / "images.npz", **{name: made})
        return "images.npz"

    return write, lambda: [{name: x[None]} for x in data.pixels(data.photographs()[1], side, views)]


def recordings(folder):
    (folder / "speech").mkdir()
    for index, file in enumerate(data.speech()[0]):
        shutil.copy(file, folder / f"speech/{index}.wav")
    return "speech"


def log_softmax(logits):
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def perplexity_ratio(feeds, original, converted):
    def surprise(outputs):
        pairs = ((f["input_ids"][0], o["logits"][0]) for f, o in zip(feeds, outputs, strict=True))
        rows = [log_softmax(x[:-1])[np.arange(len(ids) - 1), ids[1:]] for ids, x in pairs]
        return -np.concatenate(rows).mean()

    return np.exp(surprise(converted) - surprise(original))


def same_class(least_probability):
    def score(feeds, original, converted):
        one, other = (np.vstack([next(iter(x.values())) for x in s]) for s in (original, converted))
        counted = np.exp(log_softmax(one).max(1)) >= least_probability
        return np.mean((one.argmax(1) == other.argmax(1))[counted])

    return score


def nearest_among_five(feeds, original, converted):
    def ranked(outputs):
        vectors = np.vstack([each["last_hidden_state"].mean(1) for each in outputs])
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
        return np.argsort(-vectors @ vectors.T, axis=1)[:, 1:]

    return np.mean((ranked(converted)[:, :5] == ranked(original)[:, :1]).any(1))


def median_overlap(feeds, original, converted):
    overlaps = []
    for one, other in zip(original, converted, strict=True):
        confident = np.exp(log_softmax(one["logits"][0]))[:, :-1].max(1) > 0.7
        a, b = (each["pred_boxes"][0][confident] for each in (one, other))
        low = np.maximum(a[:, :2] - a[:, 2:] / 2, b[:, :2] - b[:, 2:] / 2)
        high = np.minimum(a[:, :2] + a[:, 2:] / 2, b[:, :2] + b[:, 2:] / 2)
        shared = np.maximum(high - low, 0).prod(1)
        overlaps += list(shared / (a[:, 2:].prod(1) + b[:, 2:].prod(1) - shared))
    return np.median(overlaps)


def same_letters(feeds, original, converted):
    def transcript(outputs):
        ids = np.concatenate([each["logits"][0].argmax(1) for each in outputs])
        return ids[(ids != 0) & (ids != np.roll(ids, 1))].tolist()

    return difflib.SequenceMatcher(None, transcript(original), transcript(converted), False).ratio()


TASKS = [
    Task(
        "resnet18_legacy",
        "same class, where the original is 50% sure",
        lambda share: share >= 0.95,
        *images("input", 224, views=4),
        same_class(0.5),
    ),
    Task(
        "minilm",
        "nearest neighbour among the first five",
        lambda share: share >= 0.95,
        texts("distilbert"),
        tokens("distilbert", 200, lambda ids: {"token_type_ids": 0 * ids}),
        nearest_among_five,
    ),
    Task(
        "distilbert",
        "same sentiment",
        lambda share: share >= 0.95,
        texts("distilbert"),
        tokens("distilbert", 200),
        same_class(0),
    ),
    Task(
        "distilgpt2",
        "perplexity, over the original's",
        lambda ratio: ratio <= 1.15,
        texts("distilgpt2"),
        tokens("distilgpt2", 40, empty_cache),
        perplexity_ratio,
    ),
    Task(
        "detr",
        "median IoU of confident boxes",
        lambda overlap: overlap >= 0.85,
        *images("pixel_values", DETR_SIDE, views=1),
        median_overlap,
        f'[profiles.default]\ninputs.pixel_values = "1x3x{DETR_SIDE}x{DETR_SIDE}"',
    ),
    Task(
        "wav2vec2",
        "same letters in the transcript",
        lambda share: share >= 0.97,
        recordings,
        lambda: [{"input_values": data.sound(file)[None]} for file in data.speech()[1]],
        same_letters,
    ),
]
