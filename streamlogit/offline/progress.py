"""The progress bar for commands that read files."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TextIO

lazy from tqdm import tqdm


@contextmanager
def open_progress_bar(stream: TextIO) -> Iterator[Callable[[int, float], None]]:
    """Draw a bar on `stream` if it is a terminal.

    Yields a callback that takes each batch's row count and the fraction of the input read so far.
    """
    if not stream.isatty():
        yield lambda row_count, fraction: None
        return
    bar_format = "{percentage:3.0f}%|{bar}| {desc} [{elapsed}<{remaining}]"
    with tqdm(total=1, file=stream, leave=False, bar_format=bar_format) as bar:
        total_count = 0

        def update_progress(row_count: int, fraction: float) -> None:
            nonlocal total_count
            total_count += row_count
            bar.set_description_str(f"{total_count:,} events", refresh=False)
            bar.update(min(fraction, 1) - bar.n)

        yield update_progress
