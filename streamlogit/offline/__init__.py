"""Runs the engine on files: back-tests, batch training, schema inference and simulation."""
