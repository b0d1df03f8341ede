"""Noise, and the real runs that have been labelled."""

import csv

import numpy as np
from scipy import signal

NOISES = {
    "gaussian": lambda normal: normal,
    "lognormal": lambda normal: np.exp(1.5 * normal),
    "autoregressive": lambda normal: signal.lfilter([1], [1, -0.9], normal),
}


def marked(logs, curves, label):
    with open(logs / "SOURCES.tsv", encoding="utf-8") as file:
        rows = [row for row in csv.DictReader(file, delimiter="\t") if row["rollback"] == label]
    assert rows
    return {row["file"]: curves[row["file"].rsplit(".", 1)[0]] for row in rows}
