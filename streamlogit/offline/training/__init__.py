"""The batch fit."""
