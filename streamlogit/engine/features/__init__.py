"""From a packed row to the features that a score is made of."""
