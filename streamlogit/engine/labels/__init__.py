"""Joins labels to the events that wait for them, and estimates when labels arrive."""
