"""Writes a detector's model to a file."""

import math
from pathlib import Path

from streamlogit.client.control import ControlClient, run_control_command
from streamlogit.config import Config
from streamlogit.engine.engine import Engine
from streamlogit.engine.results import Statistics
from streamlogit.errors import InputError
from streamlogit.storage.model_file import save_model
from streamlogit.storage.scratch import ScratchFile
from streamlogit.storage.snapshot import restore_engine
from streamlogit.storage.state_directory import StateDirectory


def export_model(config: Config, output_path: Path, is_local: bool) -> Statistics:
    """Write the model of `config`'s detector to `output_path`, and return its statistics.

    With `is_local`, the model is the state directory's last snapshot, and Kafka is not used.
    """
    if is_local:
        engine = _load_local_engine(StateDirectory(Path(config.state.directory)))
    else:
        engine = run_control_command(config, ControlClient.load_latest_engine)
    # The label watermark and a freeze belong to the running detector, not to the model.
    engine.set_label_watermark(math.inf)
    engine.resume()
    save_model(engine, output_path)
    return engine.get_statistics()


def _load_local_engine(directory: StateDirectory) -> Engine:
    if not (manifest := directory.read_manifest()):
        raise InputError(f"the state directory {directory.path} holds no snapshot")
    return restore_engine(manifest, directory.read, ScratchFile())
