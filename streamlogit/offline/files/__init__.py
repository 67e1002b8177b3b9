"""Readers that convert data files and mailboxes to typed Arrow columns."""
