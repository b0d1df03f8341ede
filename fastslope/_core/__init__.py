"""What every subject rests on: checks, saved state, devices and other libraries' arrays."""
