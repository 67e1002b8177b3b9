"""Extracts the configured fields from records, and coerces their values to typed columns."""
