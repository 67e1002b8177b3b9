"""Blocks to decisions: a state machine with no I/O, no wall time and no randomness."""
