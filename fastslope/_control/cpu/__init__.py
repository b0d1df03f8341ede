"""The plateau test on the CPU."""
