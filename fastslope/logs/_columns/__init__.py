"""From tables of named columns to one series of losses with its steps."""
