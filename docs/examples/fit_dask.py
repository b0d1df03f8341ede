"""Fits a line to a Dask array that no process holds whole, by merging accumulators."""

import dask
import dask.array as da

import fastslope as fs


def accumulate(chunk):
    running = fs.RunningTrend()
    running.extend(chunk)
    return running


def merged(pieces):
    running = fs.RunningTrend()  # Dask's tasks must leave their inputs alone
    for piece in pieces:
        running.merge(piece)
    return running


def fit(series, **compute_options):
    """Only a few sums leave each worker. They are merged in order, sixteen at a time."""
    pieces = [dask.delayed(accumulate)(chunk) for chunk in series.to_delayed()]
    while len(pieces) > 1:
        pieces = [dask.delayed(merged)(pieces[i : i + 16]) for i in range(0, len(pieces), 16)]
    return pieces[0].compute(**compute_options).trend()


if __name__ == "__main__":
    size, chunk = 1_000_000_000, 4_000_000  # 8 GB in all
    noise = da.random.default_rng(0).normal(size=size, chunks=chunk)
    print(fit(3 - 1e-12 * da.arange(size, chunks=chunk) + noise, scheduler="processes"))
