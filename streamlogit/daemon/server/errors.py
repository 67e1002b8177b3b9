"""The reasons for which a synchronous request fails. Each protocol maps them to its own codes."""


class RequestError(Exception):
    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.message = message  # may quote the request, so it must not be logged


class InvalidRequestError(RequestError):
    """The record at `index` is invalid. `cause` is the one that its dead letter would have."""

    def __init__(self, message: str, cause: str, index: int | None = None) -> None:
        super().__init__(message)
        self.cause = cause
        self.index = index


class RequestTooLargeError(RequestError):
    """The request exceeds a limit on its size or record count."""


class OverloadedError(RequestError):
    """Too many requests are in progress. A retry may succeed."""


class UnavailableError(RequestError):
    """The worker has no model yet, or the log did not respond in time. A retry may succeed."""
