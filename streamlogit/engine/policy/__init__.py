"""Turns scores into decisions."""
