"""The ways in which loggers smooth a loss. Each takes raw values and gives as many."""

import numpy as np
from scipy import ndimage
from scipy.signal import lfilter


def from_first(raw, weight):
    return lfilter([1 - weight], [1, -weight], raw, zi=[weight * raw[0]])[0]


def from_zero(raw, weight):
    return lfilter([1 - weight], [1, -weight], raw)


def debiased(raw, weight):
    return from_zero(raw, weight) / (1 - weight ** np.arange(1, len(raw) + 1))


def twice(raw, weight):
    return debiased(debiased(raw, weight), weight)


def moving_mean(raw, window):
    sums, counts = np.cumsum(raw), np.arange(1, len(raw) + 1)
    return (sums - np.r_[np.zeros(window), sums][: len(raw)]) / np.minimum(counts, window)


def moving_median(raw, window):
    return ndimage.median_filter(raw, window, origin=(window - 1) // 2)


def cumulative(raw, epochs=1):
    """Starting again in each epoch, as Keras prints it."""
    parts = np.array_split(raw, epochs)
    return np.concatenate([np.cumsum(part) / np.arange(1, len(part) + 1) for part in parts])


def logged(smoother, setting, raw, size, every=1, lead=0, digits=12):
    """`size` entries of a log that holds every so many steps, after `lead` that it leaves out."""
    return smoother(raw(lead + size * every), setting)[lead::every].round(digits)
