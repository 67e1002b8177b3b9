"""Model files: an engine's whole state, waiting events included."""

from pathlib import Path

from streamlogit.config import Settings
from streamlogit.engine.engine import Engine
from streamlogit.engine.labels.paged_buffer import BackingStore
from streamlogit.errors import InputError
from streamlogit.storage.atomic import open_atomically
from streamlogit.storage.state_file import CorruptStateError, encode_state, read_state


def save_model(engine: Engine, path: str | Path) -> None:
    snapshot = engine.capture()
    waiting = engine.row_buffer.read(snapshot.waiting.start, snapshot.waiting.stop)
    with open_atomically(Path(path), private=True) as stream:
        stream.writelines(encode_state(snapshot, waiting))


def load_model(
    path: str | Path, settings: Settings | None = None, memory: BackingStore | None = None
) -> Engine:
    """Return the engine in the model file at `path`, adapted to `settings` if they are given."""
    try:
        with Path(path).open("rb") as stream:
            engine = Engine.restore(*read_state(stream), settings, memory)
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise InputError(f"cannot load {path}: {error.strerror}") from None
    except (CorruptStateError, InputError) as error:
        raise InputError(f"cannot load {path}: {error}") from None
    engine.begin_warm_start()
    return engine
