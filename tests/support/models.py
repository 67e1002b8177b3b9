"""Small files and configs for the tests of fit, inspect and the report."""

import numpy as np
import pandas as pd

from streamlogit.cli.main import main


def generate_circle_frame(row_count=400, seed=0):
    """Return `row_count` uniform points, labelled positive inside a circle."""
    x, y = np.random.default_rng(seed).uniform(-1, 1, (2, row_count)).round(4)
    return pd.DataFrame(
        {"id": range(row_count), "x": x, "y": y, "label": 1 * (x * x + y * y < 0.45)}
    )


def generate_logistic_frame(row_count=2000, seed=0):
    """Return `row_count` rows whose labels follow a known logistic model of two numbers."""
    rng = np.random.default_rng(seed)
    x, y = rng.normal(size=(2, row_count)).round(4)
    label = 1 * (rng.logistic(1.5 * x - y + 0.5) > 0)
    return pd.DataFrame({"id": range(row_count), "x": x, "y": y, "label": label})


def run_on_file(directory, command, frame, config, *options):
    """Run `command` on `frame`, saved as CSV in `directory`, and return its exit status."""
    frame.to_csv(directory / "rows.csv", index=False)
    (directory / "config.toml").write_text(f'name = "test"\n{config}')
    arguments = command, directory / "rows.csv", "-c", directory / "config.toml", *options
    return main(list(map(str, arguments)))
