"""Indexes the messages in mbox files, Maildirs and directories of messages."""

import contextlib
import mmap
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from streamlogit.errors import InputError
from streamlogit.serde.mail.truncation import SCANNED_BYTES

MAX_HEADER_BYTES = 16 << 10
PROBE_BYTES = 1000
MAILDIR_DIRECTORIES = ("cur", "new")
# The reasons to skip something, as the summary words them.
DELETED, METADATA, UNREADABLE = (
    "deleted messages",
    "index files and other metadata",
    "files that are encrypted, compressed by the server or otherwise not mail",
)

_HEADER = rb"[!-9;-~]{1,100}[ \t]*:"
# Not every writer escapes a body line that starts with "From ", so a header must follow.
_FROM_LINE = rb"From .*\n(?=%b|>From )" % _HEADER
_PREAMBLE = rb"(?:\xef\xbb\xbf)?\s*"
_FIRST_FROM_LINE = re.compile(_PREAMBLE + _FROM_LINE)
_NEXT_FROM_LINE = re.compile(rb"\n" + _FROM_LINE)
_FIRST_HEADER = re.compile(_PREAMBLE + _HEADER)
_HEADER_END = re.compile(rb"\n\r?\n")
_ESCAPED_FROM = re.compile(rb"\n>(>*From )")
_CONTROL_BYTE = re.compile(rb"[\x00-\x08\x0e-\x1a]")
_COMPRESSION_SIGNATURES = (b"\x1f\x8b", b"BZh9", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"PK\x03\x04")
_DOVECOT_SIGNATURES = (b"CRYPTED\x03\x07", b"Dovecot-LZ4")
_METADATA_FILE_NAME = re.compile(
    r"dovecot.*|courier.*|cyrus\..*|subscriptions|maildirfolder|maildirsize|table_of_contents"
    r"|filterlog\.html|Thumbs\.db|desktop\.ini|.*\.(msf|dat|cmeta|plist|lock|ibex\.index.*)"
)
# Maildir's trashed flag, with the separators used on Windows too; and MH's removed messages.
_DELETED_FILE_NAME = re.compile(r".*[:;!]2,[A-Z]*T[A-Za-z]*|[,#]\d+")
# Thunderbird's Expunged bit (0x8), and the deleted flag of IMAP servers and mutt.
_DELETED_HEADER = re.compile(
    rb"^X-(Mozilla-Status: *[\da-f]{3}[89a-f]\b|Status: *[AFT]*D)", re.I | re.M
)
_IMAP_METADATA_HEADER = re.compile(rb"^X-IMAP: \d+ \d+", re.MULTILINE)


class MessageLocation(NamedTuple):
    """The byte range of one message in a file."""

    path: Path
    message_number: int | None  # in an mbox, counted from 1
    start_offset: int
    end_offset: int
    label: str | None

    @property
    def id(self) -> str:
        name = str(self.path).encode(errors="backslashreplace").decode()
        return name if self.message_number is None else f"{name}:{self.message_number}"

    def read(self) -> bytes:
        with _convert_os_errors(self.path), self.path.open("rb") as file:
            file.seek(self.start_offset)
            raw = file.read(min(self.end_offset - self.start_offset, SCANNED_BYTES))
        return raw if self.message_number is None else _ESCAPED_FROM.sub(rb"\n\1", raw)


def is_mailbox(path: Path) -> bool:
    if path.is_dir() or path.suffix.lower() in (".mbox", ".mbx", ".eml"):
        return True
    if not path.is_file():
        return False
    with _convert_os_errors(path), path.open("rb") as file:
        return _FIRST_FROM_LINE.match(file.read(PROBE_BYTES)) is not None


def index_mailbox(mailbox: Path, label: str | None, skipped: Counter[str]) -> list[MessageLocation]:
    """Return the messages in `mailbox`, with `label`. Counts what it skips in `skipped`."""
    skipped_count = skipped.total()
    with _convert_os_errors(mailbox):
        if mailbox.exists() and not (mailbox.is_dir() or mailbox.is_file()):
            raise InputError(f"{mailbox} is a pipe or a device: save the mail to a file first")
        paths = _list_files(mailbox, skipped) if mailbox.is_dir() else [mailbox]
        messages = [
            message
            for path in paths
            for message in _index_file(path, label, skipped, is_explicit=path == mailbox)
        ]
    if not messages and skipped.total() == skipped_count:
        raise InputError(f"{mailbox} holds no mail")
    return messages


def format_skipped_counts(skipped: Counter[str]) -> str:
    return "; ".join(f"{reason} ({count:,})" for reason, count in sorted(skipped.items()))


@contextlib.contextmanager
def _convert_os_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot read {error.filename or path}: {error.strerror}") from error


def _list_files(directory: Path, skipped: Counter[str]) -> Iterator[Path]:
    """Yield the files under `directory`, except in hidden ones such as a Maildir's `.Junk`."""
    is_maildir = any((directory / name).is_dir() for name in MAILDIR_DIRECTORIES)
    for path in sorted(directory.iterdir(), key=_get_natural_sort_key):
        if path.name.startswith("."):
            continue
        if path.is_dir():
            if not is_maildir or path.name in MAILDIR_DIRECTORIES:
                yield from _list_files(path, skipped)
        elif is_maildir or _METADATA_FILE_NAME.fullmatch(path.name):
            skipped[METADATA] += 1
        elif _DELETED_FILE_NAME.fullmatch(path.name):
            skipped[DELETED] += 1
        elif path.is_file():
            yield path


def _get_natural_sort_key(path: Path) -> tuple[int, str]:
    """Return a key for `path` that sorts numeric names by value: 9 before 10."""
    return len(path.name) - len(path.name.lstrip("0123456789")), path.name


def _index_file(
    path: Path, label: str | None, skipped: Counter[str], *, is_explicit: bool
) -> Iterator[MessageLocation]:
    """Yield the live messages in `path`. If `is_explicit`, a file that is not mail is an error."""
    if not (size := path.stat().st_size):
        return
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        probe = data[:PROBE_BYTES]
        if probe.startswith(_COMPRESSION_SIGNATURES):
            raise InputError(f"{path} is compressed: unpack it first")
        first = _FIRST_FROM_LINE.match(probe)
        if not (first or _FIRST_HEADER.match(probe)):
            if is_explicit:
                raise InputError(f"{path} is not mail: it starts with no header and no From line")
            if probe.startswith(_DOVECOT_SIGNATURES) or _CONTROL_BYTE.search(probe):
                skipped[UNREADABLE] += 1
                return
        if first is None or path.suffix == ".eml" or path.parent.name in MAILDIR_DIRECTORIES:
            yield MessageLocation(path, None, 0, size, label)
            return
        spans = [first.span(), *map(re.Match.span, _NEXT_FROM_LINE.finditer(data, first.end()))]
        end_offsets = [start for start, _ in spans[1:]] + [size]
        for number, ((_, start), end) in enumerate(zip(spans, end_offsets, strict=True), 1):
            headers = _HEADER_END.split(data[start : min(end, start + MAX_HEADER_BYTES)], 1)[0]
            if _DELETED_HEADER.search(headers):
                skipped[DELETED] += 1
            elif number == 1 and _IMAP_METADATA_HEADER.search(headers):
                skipped[METADATA] += 1
            else:
                yield MessageLocation(path, number, start, end, label)
