"""A worker's state directory: the newest manifest and its blobs."""

import contextlib
import fcntl
import os
from pathlib import Path

import msgspec

from streamlogit.errors import InputError
from streamlogit.storage.atomic import PARTIAL_SUFFIX, open_atomically
from streamlogit.storage.snapshot import Blob, Manifest
from streamlogit.storage.state_file import CorruptStateError

BLOB_SUFFIX = ".blob"
DIRECTORY_HINT = "give each worker its own, in state.directory or STREAMLOGIT_STATE__DIRECTORY"


class Owner(msgspec.Struct):
    detector: str = msgspec.field(name="detector")
    cluster: str | None = msgspec.field(name="cluster")


class StateDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._manifest = path / "snapshot.json"

    def ensure_exists(self) -> Path:
        """Return the path, and create the directory again if it was removed: it is only a cache."""
        self.path.mkdir(0o700, parents=True, exist_ok=True)
        return self.path

    def lock(self) -> contextlib.ExitStack:
        """Create the directory, and lock it against other daemons until the result is closed."""
        try:
            descriptor = os.open(self.ensure_exists() / "lock", os.O_RDWR | os.O_CREAT, 0o600)
        except OSError as error:
            raise InputError(
                f"cannot use the state directory {self.path}: {error.strerror}"
            ) from None
        with contextlib.ExitStack() as stack:
            stack.callback(os.close, descriptor)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise self._create_error(f"is in use by another daemon; {DIRECTORY_HINT}") from None
            for partial in self.path.glob(f".*{BLOB_SUFFIX}.*{PARTIAL_SUFFIX}"):
                partial.unlink()
            return stack.pop_all()

    def claim(self, owner: Owner) -> None:
        path = self.path / "owner.json"
        try:
            found = msgspec.json.decode(path.read_bytes(), type=Owner)
        except FileNotFoundError, msgspec.DecodeError:
            self._write_file(path, msgspec.json.encode(owner))
            return
        if found.detector != owner.detector:
            raise self._create_error(
                f'belongs to the detector "{found.detector}"; {DIRECTORY_HINT}'
            )
        if found.cluster != owner.cluster:
            raise self._create_error(
                f"belongs to another Kafka cluster ({found.cluster}, not {owner.cluster}):"
                " check kafka.bootstrap_servers, or remove the directory"
            )

    def read_manifest(self) -> Manifest | None:
        try:
            return Manifest.decode(self._manifest.read_bytes())
        except FileNotFoundError:
            return None

    def read(self, blob: Blob) -> bytes:
        try:
            data = self._get_blob_path(blob).read_bytes()
        except OSError as error:
            raise CorruptStateError(f"{self._get_blob_path(blob)}: {error.strerror}") from None
        if not blob.has_checksum_of(data):
            raise CorruptStateError(f"{self._get_blob_path(blob)} is cut short or damaged")
        return data

    def write(self, blob: Blob, data: bytes) -> None:
        self._write_file(self._get_blob_path(blob), data)

    def set_manifest(self, manifest: Manifest) -> None:
        """Write `manifest`, and delete the blobs that it does not name."""
        try:
            self._write_file(self._manifest, manifest.encode())
        finally:  # On a full disk, this frees space.
            self._delete_other_blobs(manifest.blobs)

    def delete_unused_blobs(self) -> None:
        """Delete the blobs of unfinished snapshots."""
        with contextlib.suppress(CorruptStateError):
            self._delete_other_blobs(manifest.blobs if (manifest := self.read_manifest()) else [])

    def _delete_other_blobs(self, blobs: list[Blob]) -> None:
        for path in set(self.path.glob(f"*{BLOB_SUFFIX}")) - set(map(self._get_blob_path, blobs)):
            path.unlink(missing_ok=True)

    def _get_blob_path(self, blob: Blob) -> Path:
        return self.path / Path(blob.name + BLOB_SUFFIX).name

    def _write_file(self, path: Path, data: bytes) -> None:
        self.ensure_exists()
        with open_atomically(path, private=True) as stream:
            stream.write(data)

    def _create_error(self, problem: str) -> InputError:
        return InputError(f"the state directory {self.path} {problem}")
