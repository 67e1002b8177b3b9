"""The causes for which a record is rejected, and the limits on a record."""

from typing import NamedTuple

MAX_RECORD_BYTES = 64 << 20
MAX_ID_BYTES = 1024
MAX_DEPTH = 100

REJECTION_CAUSES = (
    "malformed",
    "not_an_object",
    "too_large",
    "too_deep",
    "unknown_schema",
    "no_fields",
    "bad_id",
    "bad_label",
    "bad_action",
    "bad_time",
    "bad_number",
    "bad_category",
    "bad_text",
)


class RejectedRecord(NamedTuple):
    index: int  # type: ignore[assignment]
    cause: str  # one of REJECTION_CAUSES
    detail: str  # one line, which may quote the record: never log it


class InvalidRecordError(Exception):
    """Raised while one record is decoded, and reported as its `RejectedRecord`."""

    def __init__(self, cause: str, detail: str) -> None:
        super().__init__(detail)
        self.cause = cause
        self.detail = detail

    @classmethod
    def from_depth_limit(cls) -> InvalidRecordError:
        return cls("too_deep", f"nested more than {MAX_DEPTH} levels deep")

    def copy_without_traceback(self) -> InvalidRecordError:
        """Return a copy that is safe to store.

        The traceback of a caught error keeps its frames, and their buffers, in a reference cycle.
        """
        return InvalidRecordError(self.cause, self.detail)


# The first error of each rejected record, by row index.
type RowErrors = dict[int, InvalidRecordError]
