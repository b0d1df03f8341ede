"""Real data that comes with Python, and with Debian's dataset-fashion-mnist and fortunes.

Fashion-MNIST is by Han Xiao, Kashif Rasul and Roland Vollgraf (Zalando Research, MIT licence).
"""

import functools
import gzip
import re
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

FASHION = Path("/usr/share/datasets/fashion-mnist")
FORTUNES = Path("/usr/share/games/fortunes")
ALPHABET = "abcdefghijklmnopqrstuvwxyz .,'-?"
HELD_OUT = 4096


@functools.cache
def fashion():
    """Pictures of 14 by 14 pixels between 0 and 1, and their labels."""
    pixels, labels = (
        np.frombuffer(gzip.decompress((FASHION / name).read_bytes()), np.uint8, offset=header)
        for name, header in (("train-images-idx3-ubyte.gz", 16), ("train-labels-idx1-ubyte.gz", 8))
    )
    pictures = pixels.reshape(-1, 14, 2, 14, 2).mean((2, 4), np.float32) / 255
    return pictures, labels.astype(np.int32)


def fortunes(*subjects):
    return " ".join((FORTUNES / subject).read_text(encoding="utf-8") for subject in subjects)


def prose():
    return fortunes("cookie", "people", "science", "wisdom", "work", "politics", "literature")


def manual():
    return " ".join(topics[name] for name in sorted(topics))


def passages(text, length=17):
    """Rows of letters that do not overlap."""
    letters = [ALPHABET.index(c) for c in re.sub(r"[^a-z.,'?-]+", " ", text.lower())]
    return np.array(letters[: len(letters) // length * length], np.int32).reshape(-1, length)


def split(*columns):
    """Shuffles the rows, and returns the training ones and the held-out ones."""
    order = np.random.default_rng(0).permutation(len(columns[0]))
    held_out, training = np.split(order, [min(HELD_OUT, len(order) // 5)])
    return [tuple(column[rows] for column in columns) for rows in (training, held_out)]
