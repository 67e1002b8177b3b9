import base64
import tracemalloc
from email.message import EmailMessage

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from streamlogit.config.mail import MAIL_PARTS
from streamlogit.engine.batch import MAX_BODY_BYTES, MAX_TEXT_BYTES
from streamlogit.offline.simulation.mail_simulator import simulate_mail
from streamlogit.serde.mail.mime import MAX_ATTACHED_MESSAGE_COUNT
from streamlogit.serde.mail.parts import parse_mail, warm_up
from streamlogit.serde.mail.truncation import KEPT_BYTES, truncate_message

HEADERS = b"From: a@shop.example\nSubject: Hello\n"
MIXED = b"Content-Type: multipart/mixed; boundary=b\n\n"
BASE64 = b"Content-Transfer-Encoding: base64\n\n"
TEXT_PART = b"--b\nContent-Type: text/plain\n\nfree prize\n--b--\n"
SAMPLES = [raw for raw, _ in simulate_mail(40, seed=1)]


def parse_parts(raw):
    return dict(zip(MAIL_PARTS, map(bytes.decode, parse_mail(raw).parts), strict=True))


def test_each_part_is_extracted_separately():
    message = EmailMessage()
    message["Received"] = "from mx.shop.example by mx.example.org; Mon, 5 Jan 2026 10:00:00 +0000"
    message["Delivered-To"] = "Ann@example.org"
    message["From"] = "Zoë <Zoe@Shop.Example>"
    message["Subject"] = "Grüße 免费"
    message.set_content("Plain words https://one.example/path")
    message.add_alternative('<a href="http://t%77o.example?x">Rich</a> words', subtype="html")
    message.add_attachment(b"secret", "application", "zip", filename="Rechnung März.zip")
    parts = parse_parts(message.as_bytes())
    assert parts.pop("headers").endswith("from mx.shop.example by mx.example.org")
    assert parts == {
        "subject": "grüsse 免费",
        "sender": "zoë <zoe@shop.example>",
        "body": "rich words plain words https://one.example/path",
        "links": "two.example one.example",
        "attachments": "rechnung märz.zip application/zip",
    }
    assert parse_mail(message.as_bytes()).fields == {
        "sender_address": b"zoe@shop.example",
        "sender_domain": b"shop.example",
        "recipient": b"ann@example.org",
    }


@pytest.mark.parametrize(
    ("sender", "domain"),
    [
        (b'"boss@bank.example" <x@Other.Example>', b"other.example"),
        (b'"Unclosed <x@other.example', b"other.example"),
        (b"nobody", b""),
    ],
)
def test_sender_domain_ignores_display_name(sender, domain):
    assert parse_mail(b"FROM: " + sender + b"\n\nhi").fields["sender_domain"] == domain


@pytest.mark.parametrize(
    "header",
    ["X-Spam-Status", "X-Spam-Flag", "X-Rspamd-Action", "X-Bogosity", "X-Gmail-Labels", "Status"],
)
def test_verdict_headers_are_ignored(header):
    assert parse_mail(f"{header}: spam\n".encode() + SAMPLES[0]) == parse_mail(SAMPLES[0])


def test_topmost_duplicate_header_is_used():
    raw = b"Authentication-Results: spf=fail\nAuthentication-Results: spf=pass\n\nhi"
    assert parse_parts(raw)["headers"] == "authentication-results: spf=fail"


def test_long_signature_does_not_displace_received_headers():
    signature = b"DKIM-Signature: b=" + b"QUJD\n " * 2000 + b"x\n"
    received = b"Received: from a.example; today\nReceived: from\n\tb.example; today\n"
    assert parse_parts(signature + received + b"\nhi")["headers"] == "from a.example from b.example"


@pytest.mark.parametrize(
    "transform",
    [
        lambda raw: raw.replace(b"\n", b"\r\n"),
        lambda raw: raw.replace(b"\n", b"\r"),
        lambda raw: b"\xef\xbb\xbf" + raw,
        lambda raw: b"From a@example.com Mon Jan  5 10:00:00 2026\n" + raw,
    ],
)
def test_line_endings_bom_and_mbox_separator_are_ignored(transform):
    assert [parse_mail(transform(raw)) for raw in SAMPLES] == [parse_mail(raw) for raw in SAMPLES]


@pytest.mark.parametrize(
    ("charset", "codec", "text"),
    [
        ("gb2312", "gb2312", "免费领取"),
        ("iso-2022-jp", "iso-2022-jp", "無料です"),
        ("koi8-r", "koi8-r", "приз"),
        ("iso-8859-1", "latin-1", "café"),
        ("us-ascii", "utf-8", "免费 приз"),
        ("uft-8", "utf-8", "免费 приз"),
    ],
)
def test_charsets_are_decoded(charset, codec, text):
    headers = f"Content-Type: text/plain; charset={charset}\n".encode()
    assert parse_parts(headers + BASE64 + base64.b64encode(text.encode(codec)))["body"] == text


@pytest.mark.parametrize("start", [b"", MIXED + b"--b\n"])
def test_unescaped_bytes_in_quoted_printable_are_preserved(start):
    headers = (
        b"Content-Type: text/plain; charset=gb2312\nContent-Transfer-Encoding: quoted-printable"
    )
    assert parse_parts(start + headers + "\n\n免费=21".encode("gb2312"))["body"] == "免费!"


@pytest.mark.parametrize(
    "subject", [b"fr=?utf-8?q?ee?=", b"=?UTF-8?B?ZnJlZQ?=", b"=?utf-8*en-GB?q?fr=65e?="]
)
def test_malformed_encoded_words_are_decoded(subject):
    assert parse_parts(b"Subject: " + subject + b"\n\nhi")["subject"] == "free"


@pytest.mark.parametrize(
    "remainder",
    [
        b"Message-ID: <[a@example.com]>\n\nfree prize",
        b"Content-Type: text/plain; name*\n\nfree prize",
        b"Content-Type: text/plain; charset=uft-8\n\nfree prize",
        b"Content-Type: text/plain charset=us-ascii\n\nfree prize",
        b"Content-Type: nonsense\n\nfree prize",
        b"Content-Type: multipart/mixed\n\nfree prize",
        b"Content-Transfer-Encoding: rot13\n\nfree prize",
        b"free prize with no blank line before it",
        b"free prize at http://shop.example\n\nand more",
        b"a line that is no header\nContent-Transfer-Encoding : base64\n\nZnJlZSBwcml6ZQ==",
        MIXED + b"free prize",
        MIXED + b"--other\nContent-Type: text/html\n\nfr<b>ee prize",
        MIXED + b"--b\n\nfree prize",
        MIXED + b"--b\n overhanging\n\nfree prize\n--b--\n",
        MIXED + b"--b\nContent-Type: image/gif\n" + BASE64 + b"!!!\n" + TEXT_PART,
        BASE64 + b"ZnJlZSBwcml6ZQ",
        b"Content-Transfer-Encoding: (a comment) base64\n\nZnJlZSBwcml6ZQ==",
        b"Content-Transfer-Encoding: BASE64 \n\nZnJlZSBwcml6ZQ==",
        MIXED + b'--b\ncontent-transfer-encoding: "quoted-printable"\n\nfr=65e prize\n--b--\n',
        BASE64 + b"ZnJl!ZSBw*cml6ZQ==\n\nA list's footer",
    ],
)
def test_malformed_message_is_parsed(remainder):
    parts = parse_parts(HEADERS + remainder)
    assert (parts["subject"], parts["sender"]) == ("hello", "a@shop.example")
    assert "free prize" in parts["body"]


@pytest.mark.parametrize(
    "padding", [b" \n", b"&nbsp;&zwnj;", b"<!-- x -->", b"<b></b>", b"<p hidden>hidden words</p>"]
)
def test_padding_does_not_hide_the_text(padding):
    raw = b"Content-Type: text/html\n\n" + padding * (400_000 // len(padding)) + b"free prize"
    assert parse_parts(raw)["body"].partition("\n")[0] == "free prize"


def test_long_body_keeps_its_head_and_tail():
    body = parse_parts(b"\nfirst " + "é ".encode() * 100_000 + b"last")["body"]
    assert body.startswith("first é") and body.endswith("é last")
    assert len(body.encode()) < MAX_BODY_BYTES - MAX_TEXT_BYTES


@pytest.mark.parametrize(
    ("text", "declared_charset", "actual_charset"),
    [
        ("無料です", "shift_jis", "shift_jis"),
        ("скидка", "windows-1251", "cp1251"),
        ("café", "utf-8", "latin-1"),
        ("café", "koi8-r", "utf-8"),
        ("café", "uft-8", "latin-1"),
    ],
)
def test_meta_charset_is_used_only_if_consistent(text, declared_charset, actual_charset):
    page = f'<META http-equiv="Content-Type" content="text/html; charset={declared_charset}">{text}'
    assert parse_parts(b"Content-Type: text/html\n\n" + page.encode(actual_charset))["body"] == text


@pytest.mark.parametrize(
    "tag", ["*****SPAM*****", "[SPAM]", "{Spam?}", "*** SPAM(7.3) ***", "[Possible spam]", "SPAM:"]
)
def test_subject_tag_of_an_earlier_filter_is_removed(tag):
    assert parse_parts(f"Subject: {tag} No spam [news]\n\n".encode())["subject"] == "no spam [news]"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Fr\u0435\u0435 \u0441\u043e\u0440\u0443 \u041d\u0415RE", "free copy here"),
        ("v\u200b\u0456\u200bagra \u0406N n\u03bfw", "viagra in now"),
        ("выиграл пpиз", "выиграл приз"),
        ("Hello, а у нас сор", "hello, а у нас сор"),  # noqa: RUF001
        ("και το 5 μg", "και το 5 μg"),
    ],
)
def test_confusables_are_folded_only_in_mixed_script_text(text, expected):
    parts = parse_parts(f"Subject: {text}\n\n{text}".encode())
    assert parts["subject"] == parts["body"] == expected


@pytest.mark.parametrize(
    ("markup", "expected"),
    [
        ("<a href='http://a.example/x'><b>https://bank.example/</b></a>", {"mismatchedlink"}),
        ("<A HREF=http://bank.example@a.example>www.bank.example</A>", {"mismatchedlink"}),
        ("<a href='http://click.bank.example/x'>Bank.example</a>", set()),
        ("<a href='http://a.example/x'>Read more</a>", set()),
        ("<p hidden>filler</p>", {"hiddentext"}),
        ("<p hidden>&nbsp;&zwnj;</p>", set()),
    ],
)
def test_hiding_and_mismatched_links_are_features(markup, expected):
    links = parse_parts(f"Content-Type: text/html\n\n{markup}".encode())["links"]
    assert {token for token in links.split() if "." not in token} == expected


def test_attached_messages_are_read_up_to_a_limit():
    message = EmailMessage()
    message["Subject"] = "Inner"
    message.set_content("free prize", cte="base64")
    for depth in range(1, MAX_ATTACHED_MESSAGE_COUNT + 2):
        inner, message = message, EmailMessage()
        message.add_attachment(inner)
        is_read = parse_parts(message.as_bytes())["body"] == "inner free prize"
        assert is_read == (depth <= MAX_ATTACHED_MESSAGE_COUNT)


def test_delsp_joins_words_across_soft_line_breaks():
    raw = b"Content-Type: text/plain; format=flowed; DelSp=Yes\n\nfr \nee  \nprize"
    assert parse_parts(raw)["body"] == "free prize"
    assert parse_parts(raw.replace(b"Yes", b"No"))["body"] == "fr ee prize"


def test_filename_with_language_tag_is_decoded():
    raw = b"Content-Type: application/zip; name*=utf-8'de'M%C3%A4rz.zip\n\nx"
    assert parse_parts(raw)["attachments"] == "märz.zip application/zip"


def build_attachment(megabytes):
    lines = base64.encodebytes(bytes(57)) * int(megabytes * 1e6 / 57)
    return b'--b\nContent-Type: application/zip; name="big.zip"\n' + BASE64 + lines


def build_nested_multipart(level_count):
    level = b"Content-Type: multipart/mixed; boundary=%d.\n\n--%d.\n"
    return b"".join(level % (depth, depth) for depth in range(level_count))


OVERSIZED_MESSAGES = {
    "attachment first": lambda: MIXED + build_attachment(25) + TEXT_PART,
    "many attachments first": lambda: MIXED + build_attachment(0.25) * 100 + TEXT_PART,
    "many parts": lambda: MIXED + b"--b\nContent-Type: image/gif\n\nx\n" * 10_000 + TEXT_PART,
    "nesting": lambda: build_nested_multipart(1000) + b"\nfree prize",
    "nesting with CRLF": lambda: (build_nested_multipart(1000) + b"\nfree prize").replace(
        b"\n", b"\r\n"
    ),
    "nesting round an attachment": lambda: (
        build_nested_multipart(200) + MIXED + build_attachment(25) + TEXT_PART
    ),
    "long text": lambda: BASE64 + base64.b64encode(b"free prize " * 2_000_000),
    "many headers": lambda: b"A: b\n" * 20_000 + b"\nfree prize",
    "unclosed encoded words": lambda: b"To:" + b" =?a" * 100_000 + b"\n\nfree prize",
}


@pytest.mark.parametrize("case_name", OVERSIZED_MESSAGES)
def test_oversized_message_is_parsed_in_bounded_memory(case_name):
    raw = HEADERS + OVERSIZED_MESSAGES[case_name]()
    warm_up()
    tracemalloc.start()
    parts = parse_parts(raw)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert parts["subject"] == "hello"
    assert parts["body"].startswith("free prize")
    assert peak < 5 * KEPT_BYTES


def test_message_within_limits_is_not_truncated():
    raw = HEADERS + MIXED + build_attachment(0.2) + TEXT_PART
    assert truncate_message(raw) == raw


FRAGMENTS = st.binary(max_size=8) | st.sampled_from(
    [b"\n", b"\n\n", b"\r", b"\n--", b"=?", b"?=", b'"', b";", b"*", b"<", b"\xff", BASE64, MIXED]
)


@settings(max_examples=500)
@given(
    st.sampled_from(SAMPLES),
    st.lists(st.tuples(st.integers(0, 1500), st.integers(0, 40), FRAGMENTS), max_size=8),
    st.none() | st.integers(0, 3000),
)
def test_corrupted_message_produces_valid_parts(raw, edits, length):
    for edit_offset, removed_count, inserted in edits:
        raw = raw[:edit_offset] + inserted + raw[edit_offset + removed_count :]
    for name, text in parse_parts(raw[:length]).items():
        assert len(text.encode()) <= (MAX_BODY_BYTES if name == "body" else MAX_TEXT_BYTES)
        assert all(line == " ".join(line.split()) for line in text.split("\n", name == "body"))


@given(st.sampled_from(SAMPLES), st.integers(0, 1500), FRAGMENTS)
def test_body_corruption_preserves_subject_and_sender(raw, offset, fragment):
    edit_offset = raw.index(b"\n\n") + 2 + offset
    corrupted, original = (
        parse_parts(raw[:edit_offset] + fragment + raw[edit_offset + 20 :]),
        parse_parts(raw),
    )
    assert (corrupted["subject"], corrupted["sender"]) == (original["subject"], original["sender"])
