"""Fits, counts and quantiles, of whole series and of streams."""
