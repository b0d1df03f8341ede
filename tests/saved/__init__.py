"""Runs whose saved state is frozen in tests/fixtures. They use only what release 0.1.0 had."""
