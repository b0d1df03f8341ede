"""Optimizers: their rules, their state and the order of a step."""
