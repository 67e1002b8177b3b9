"""The stored example of each format loads completely and works. A newer version is rejected."""

from pathlib import Path

import msgspec
import pytest
from sklearn.metrics import roc_auc_score

from streamlogit.config import parse_config
from streamlogit.daemon.replication import entries
from streamlogit.daemon.replication.commit import Commit, ModelSummary
from streamlogit.daemon.replication.replica import Replica
from streamlogit.engine.labels.paged_buffer import InMemoryStore
from streamlogit.errors import InputError, StreamlogitError
from streamlogit.storage import state_file
from streamlogit.storage.model_file import load_model
from streamlogit.storage.snapshot import Manifest, restore_engine, unpack_state
from streamlogit.storage.state_directory import Owner, StateDirectory
from tests.support.traffic import compute_scores, create_payments

VERSION_1_DIRECTORY = Path(__file__).with_name("version_1")
LEARNED_COUNT, WAITING_COUNT, LOGGED_COUNT = 500, 20, 10
VERSION_1_TAGS = {"Block", "Configure", "SetThreshold", "Freeze", "Resume", "Rollback", "Save"}
CONFIG = parse_config(
    {
        "name": "stored",
        "kafka": {"events": "events", "labels": "labels", "flags": "flags"},
        "events": {"time": "time"},
        "features": {"numbers": ["amount"], "categories": ["country"], "entities": ["card"]},
        "labels": {"wait": "1h", "unlabelled": "ignore"},
    }
)
STATE_DIRECTORY = StateDirectory(VERSION_1_DIRECTORY / "state_directory")


def read_stored_log():
    return msgspec.msgpack.decode((VERSION_1_DIRECTORY / "log.msgpack").read_bytes())


def test_model_file_and_snapshot_load_the_same_trained_model():
    events = create_payments(300, LEARNED_COUNT + WAITING_COUNT, labelled=False)
    scores = []
    for engine in (
        load_model(VERSION_1_DIRECTORY / "model"),
        restore_engine(STATE_DIRECTORY.read_manifest(), STATE_DIRECTORY.read, InMemoryStore()),
    ):
        assert engine.settings == CONFIG.settings
        assert (engine.get_statistics().examples_learned, engine.get_statistics().entities) == (
            LEARNED_COUNT,
            50,
        )
        scores.append(list(compute_scores(CONFIG, events, engine).values()))
    assert scores[0] == scores[1]
    assert roc_auc_score([event["truth"] for event in events], scores[0]) > 0.95
    with pytest.raises(InputError, match='the detector "stored"'):
        STATE_DIRECTORY.claim(Owner("other", "cluster"))


def test_applying_the_log_to_the_snapshot_matches_the_commit():
    manifest, log = (
        STATE_DIRECTORY.read_manifest(),
        list(map(entries.decode_entry, read_stored_log())),
    )
    assert {type(entry).__struct_config__.tag for entry in log} == VERSION_1_TAGS
    replica = Replica(
        manifest.checkpoint, restore_engine(manifest, STATE_DIRECTORY.read, InMemoryStore())
    )
    labelled, decided, *_ = map(replica.apply_entry, log)
    assert (labelled.block.labels.row_count, len(decided.decisions.scores)) == (
        WAITING_COUNT,
        LOGGED_COUNT,
    )
    assert [dead_letter.value for dead_letter in decided.block.dead_letters] == [b"[]"]
    assert replica.offsets == {("labels", 0): WAITING_COUNT, ("events", 0): LOGGED_COUNT + 2}

    commit = Commit.decode((VERSION_1_DIRECTORY / "commit.json").read_text())
    assert (commit.origin, commit.position) == (replica.origin, replica.position)
    for summary in commit.summary, ModelSummary.from_statistics(replica.engine.get_statistics()):
        assert (summary.example_count, summary.threshold) == (
            LEARNED_COUNT + WAITING_COUNT + LOGGED_COUNT,
            0.25,
        )


def test_newer_version_of_each_format_is_rejected():
    def read_with_newer_version(path):
        data = path.read_bytes()
        assert data.count(b'"version":') == 1
        return data.replace(b'"version":', b'"version":9')

    state = STATE_DIRECTORY.read(STATE_DIRECTORY.read_manifest().state)[len(state_file.MAGIC) + 1 :]
    record = read_stored_log()[0][len(entries.HEADER) :]
    for decode, data in (
        (Commit.decode, read_with_newer_version(VERSION_1_DIRECTORY / "commit.json").decode()),
        (
            Manifest.decode,
            read_with_newer_version(VERSION_1_DIRECTORY / "state_directory/snapshot.json"),
        ),
        (entries.decode_entry, entries.MAGIC + b"\xff" + record),
        (unpack_state, state_file.MAGIC + b"\xff" + state),
    ):
        with pytest.raises(StreamlogitError, match="upgrade"):
            decode(data)
