"""The engine's state, and the only code that takes all of it."""
