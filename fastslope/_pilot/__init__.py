"""The parts of Autopilot and of the divergence detector."""
