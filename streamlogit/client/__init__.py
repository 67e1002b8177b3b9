"""Programs that use a detector's topics: `send`, `tail`, `demo` and the control commands."""
