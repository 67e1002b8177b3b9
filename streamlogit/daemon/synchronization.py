"""Synchronization primitives for the daemon's asyncio tasks."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

type Predicate = Callable[[], object]


class ConditionVariable:
    """Wakes each waiting task once its predicate is true. Call `notify_all` after a change."""

    def __init__(self) -> None:
        self._waiters: dict[asyncio.Future[None], Predicate] = {}

    def notify_all(self) -> None:
        for waiter, predicate in self._waiters.items():
            if not waiter.done() and predicate():
                waiter.set_result(None)

    async def wait_until(self, predicate: Predicate, timeout_seconds: float | None = None) -> bool:
        """Wait until `predicate` is true. Returns False if `timeout_seconds` pass first."""
        if predicate():
            return True
        try:
            async with asyncio.timeout(timeout_seconds):
                while not predicate():
                    waiter = asyncio.get_running_loop().create_future()
                    self._waiters[waiter] = predicate
                    try:
                        await waiter
                    finally:
                        del self._waiters[waiter]
        except TimeoutError:
            return False
        return True


def get_loop_time() -> float:
    """Return the event loop's monotonic time, which a simulated loop can control."""
    return asyncio.get_running_loop().time()


async def run_until_first_completed(*coroutines: Coroutine[Any, Any, object]) -> None:
    """Run `coroutines` until one finishes, cancel the others, and raise its exception if any."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    for task in tasks:
        if task in done:
            task.result()
