"""Synchronous decisions: the protocol-neutral service, and the servers in front of it."""
