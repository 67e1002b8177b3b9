"""Parsing of raw RFC 5322 messages."""
