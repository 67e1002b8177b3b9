"""Deserializes events and labels into batches, and serializes decisions."""
