"""Pipelines the stages of a stream across threads."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

PREFETCH_DEPTH = 3  # absorbs variation in the producer's and the consumer's speed


def prefetch_items[Item](items: Iterator[Item]) -> Iterator[Item]:
    """Yield `items`, which must not contain None, while a thread produces the next ones.

    Arrow and the kernels release the GIL, so reading and deciding each get a core.
    """
    with ThreadPoolExecutor(1) as executor:
        futures = deque(executor.submit(next, items, None) for _ in range(PREFETCH_DEPTH))
        while (item := futures.popleft().result()) is not None:
            futures.append(executor.submit(next, items, None))
            yield item


@contextmanager
def run_in_background[**Arguments](
    function: Callable[Arguments, None],
) -> Iterator[Callable[Arguments, None]]:
    """Yield a wrapper that runs `function` on a thread, after waiting for the previous call."""
    with ThreadPoolExecutor(1) as executor:
        pending: Future[None] = executor.submit(lambda: None)

        def submit_call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> None:
            nonlocal pending
            pending.result()
            pending = executor.submit(function, *args, **kwargs)

        yield submit_call
        pending.result()


def mark_last_item[Item](items: Iterator[Item]) -> Iterator[tuple[Item, bool]]:
    """Yield each of `items`, which must not contain None, with whether it is the last."""
    item = next(items, None)
    while item is not None:
        next_item = next(items, None)
        yield item, next_item is None
        item = next_item
