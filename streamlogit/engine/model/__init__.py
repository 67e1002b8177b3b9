"""The logistic regression, its optimizer, its counters and its guard."""
