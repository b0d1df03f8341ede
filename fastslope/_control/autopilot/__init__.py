"""Autopilot and its parts."""
