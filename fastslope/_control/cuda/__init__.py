"""The plateau test on a GPU."""
