"""Infers a config from the values and the column names in a sample of a file."""
