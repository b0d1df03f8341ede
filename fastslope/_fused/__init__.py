"""Runs arithmetic over many arrays in one pass, on either back end.

A `plan` orders arithmetic on `operands` into statements, which each back end prints in its own
language. A `runner` checks the caller's arrays against the `layout` of the weights and launches it.
"""
