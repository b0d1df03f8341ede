"""Decisions about a run: when to change the rate, roll back or stop."""
