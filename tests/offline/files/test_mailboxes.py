import gzip
import mailbox

import pyarrow as pa
import pytest

from streamlogit.config.loading import parse_config
from streamlogit.errors import InputError
from streamlogit.offline.files import mailboxes
from streamlogit.offline.files.mail_store import is_mailbox
from streamlogit.offline.files.mailboxes import read_mailboxes
from streamlogit.offline.files.reader import FileReader, Mailboxes

FROM_LINE = b"From a@example.com Mon Jan  5 10:00:00 2026\n"


def build_message(number, headers=""):
    return f"{headers}Subject: {number}\n\nHello\nFrom here on, text.\n".encode()


def write_mailbox(mailbox_type, path, messages):
    box = mailbox_type(path)
    for raw in messages:
        box.add(raw)
    box.close()
    return path


def read_table(spam=(), ham=(), unlabelled=(), **events):
    config = parse_config({"name": "t", "features": {"email": "raw"}, "events": events})
    batches = read_mailboxes(spam, ham, unlabelled, config.settings)
    return pa.Table.from_batches(list(batches)).to_pydict()


@pytest.mark.parametrize("mailbox_type", [mailbox.mbox, mailbox.Maildir, mailbox.MH])
def test_reads_all_messages_of_each_mailbox_type(mailbox_type, tmp_path):
    messages = [build_message(number) for number in range(12)]
    path = write_mailbox(mailbox_type, tmp_path / "box", messages)
    table = read_table(spam=[path])
    assert is_mailbox(path)
    assert sorted(map(bytes.strip, table["raw"])) == sorted(map(bytes.strip, messages))
    assert len(set(table["id"])) == 12
    assert set(table["label"]) == {"spam"}


@pytest.mark.parametrize(("bom", "newline"), [(b"", b"\n"), (b"\xef\xbb\xbf", b"\r\n")])
def test_unescaped_from_line_in_body_does_not_split_message(bom, newline, tmp_path):
    path = tmp_path / "box"
    path.write_bytes(bom + ((FROM_LINE + build_message(1) + b"\n") * 2).replace(b"\n", newline))
    assert read_table(unlabelled=[path])["id"] == [f"{path}:1", f"{path}:2"]


def test_maildir_skips_subdirectories_and_partial_deliveries(tmp_path):
    inbox = write_mailbox(mailbox.Maildir, tmp_path / "inbox", [build_message(1)])
    write_mailbox(mailbox.Maildir, inbox / ".Junk", [build_message(2)])
    (inbox / "tmp" / "half").write_bytes(build_message(3))
    (inbox / "dovecot-uidlist").write_text("3 V1")
    assert read_table(ham=[inbox])["raw"] == [build_message(1)]


def test_deleted_messages_and_index_files_are_skipped_and_counted(tmp_path):
    flags = ["X-Mozilla-Status: 0001\n", "X-Mozilla-Status: 0009\n", "X-Status: AD\n", ""]
    quoted_flag = b"Quoted\nX-Mozilla-Status: 0008\n"
    files = {
        "Inbox": b"".join(FROM_LINE + build_message(1, f) + quoted_flag + b"\n" for f in flags),
        "Inbox.msf": b"// <!-- <mdb:mork:z v=1.4/> -->",
        "msgFilterRules.dat": b'version="9"',
        "mailboxes.db": b"\x01\x03\x00\x00",
        "notes/1": b"Text without headers.",
        "Archive/cur/1.host:2,S": build_message(2),
        "Archive/cur/2.host:2,STa": build_message(3),
        "Archive/cur/3.host:2,S": b"Dovecot-LZ4\r*\x9b\xc5",
        "Archive/dovecot.index.cache": b"\x01\x00",
    }
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content)
    settings = parse_config({"name": "t", "features": {"email": "raw"}}).settings
    reader = FileReader(Mailboxes([], [tmp_path], []), settings)
    ids = [id.removeprefix(f"{tmp_path}/") for batch in reader for id in batch["id"].to_pylist()]
    assert ids == ["Archive/cur/1.host:2,S", "Inbox:1", "Inbox:4", "notes/1"]
    (note,) = reader.source.get_notes()
    for expected in ("deleted messages (3)", "not mail (2)", "metadata (3)"):
        assert expected in note


def test_mailbox_of_only_deleted_messages_is_an_error_only_if_alone(tmp_path):
    deleted = [build_message(1, "X-Mozilla-Status: 0008\n")]
    trash = write_mailbox(mailbox.mbox, tmp_path / "trash", deleted)
    inbox = write_mailbox(mailbox.mbox, tmp_path / "inbox", [build_message(2)])
    assert read_table([trash], [inbox])["label"] == ["ham"]
    with pytest.raises(InputError, match=r"no mail; skipped: deleted messages \(1\)"):
        read_table([trash])


def test_classes_are_interleaved_across_batches(tmp_path, monkeypatch):
    monkeypatch.setattr(mailboxes, "MAX_BATCH_MESSAGE_COUNT", 5)
    spam = write_mailbox(mailbox.mbox, tmp_path / "spam", map(build_message, range(4)))
    ham = write_mailbox(mailbox.mbox, tmp_path / "ham", map(build_message, range(8)))
    assert read_table([spam], [ham], label="verdict")["verdict"] == ["ham", "spam", "ham"] * 4


def test_messages_are_sorted_by_arrival_if_time_is_configured(tmp_path):
    forged = "Received: by mx; 1 Jan 1970 00:00:30 +0000\nDate: 1 Jan 2099 00:00:00 +0000\n"
    dated = [f"Date: 1 Jan 1970 01:00:{second} +0100\n" for second in (10, 50)]
    spam = write_mailbox(
        mailbox.mbox, tmp_path / "spam", [build_message(1, forged), build_message(2, "Date: ?\n")]
    )
    ham = write_mailbox(mailbox.mbox, tmp_path / "ham", [build_message(3, date) for date in dated])
    table = read_table([spam], [ham], time="time")
    assert table["time"] == [10, 30, 30, 50]
    assert table["label"] == ["ham", "spam", "spam", "ham"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b"", "holds no mail"),
        (b"From Date,To Date\n1,2\n", "is not mail"),
        (gzip.compress(FROM_LINE + build_message(1)), "is compressed"),
    ],
    ids=["missing", "empty", "table", "compressed"],
)
def test_invalid_mailbox_is_rejected_with_cause(content, cause, tmp_path):
    path = tmp_path / "input"
    if content is not None:
        path.write_bytes(content)
    assert not is_mailbox(path)
    with pytest.raises(InputError, match=cause):
        read_table(spam=[path])


def test_config_without_email_is_rejected(tmp_path):
    settings = parse_config({"name": "t", "features": {"text": ["memo"]}}).settings
    with pytest.raises(InputError, match="set email"):
        next(read_mailboxes([tmp_path], [], [], settings))
