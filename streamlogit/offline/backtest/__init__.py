"""Runs the engine over a file, and summarizes its decisions."""
