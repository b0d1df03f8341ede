"""The CUDA back end: the code that builds and launches the sources in `fastslope.kernels`."""
