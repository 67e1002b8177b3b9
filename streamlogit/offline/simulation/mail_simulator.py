"""Seeded mail for the demo, tests and benchmarks. All addresses and hosts are reserved ones.

No single feature separates the classes. Spam comes in time-limited campaigns, reuses phrases of ham
and is sometimes sent from legitimate accounts, and retail ham shares phrases with spam.
"""

import base64
import quopri
import random
from collections.abc import Iterator
from email.utils import formatdate
from typing import NamedTuple

SPAM_FRACTION = 0.3
MEAN_CAMPAIGN_MESSAGE_COUNT = 40
START_TIME = 1_767_225_600  # 2026-01-01


def _split_phrases(text: str) -> list[str]:
    return [phrase.strip() for phrase in text.split(",")]


_COMMON_PHRASES = _split_phrases(
    "thank you, let me know, this week, as soon as you can, best regards, good morning, see below,"
    "if you have questions, by Friday, more details, next month, please note, our team, one more"
    " thing, as promised, for your records, right away, have a look, 请查收, よろしくお願いします"
)
_WORK_PHRASES = _split_phrases(
    "meeting notes, the quarterly budget, draft attached, review the contract, release schedule,"
    "the build is failing, invoice approved, reset my password, agenda for Monday, 会议记录, 議事録"
)
_PERSONAL_PHRASES = _split_phrases(
    "dinner on Sunday, holiday photos, happy birthday, the train is late, feed the cat, we won the"
    " match, tickets are booked, call your sister, the money I owe you, schöne Grüße, до встречи"
)
_RETAIL_PHRASES = _split_phrases(
    "your order has shipped, track your parcel, special offer, free delivery, your receipt, new"
    " arrivals, manage your account, limited time, unsubscribe, your statement is ready, 新品上市"
)
_PHISHING_PHRASES = _split_phrases(
    "verify your account, unusual sign-in, confirm your password, mailbox is full, payment failed,"
    "parcel is on hold, within 24 hours, overdue invoice, access suspended, アカウントを確認"
)
_PRIZE_PHRASES = _split_phrases(
    "you have won, claim your prize, free gift card, act now, selected winner, unclaimed funds,"
    "small transfer fee, strictly confidential, dear beneficiary, 恭喜中奖, вы выиграли"
)
_SALES_PHRASES = _split_phrases(
    "lowest prices, no prescription, lose weight fast, double your money, guaranteed returns, work"
    " from home, luxury watches, instant loan, special offer, limited time, 免费领取"
)
_LOCAL_PARTS = _split_phrases(
    "info, support, billing, news, office, sales, team, service, hello, accounts"
)
_SYLLABLES = _split_phrases(
    "al, be, cor, da, en, fi, go, ha, in, ka, lo, mi, nu, or, pa, ri, sol, tu"
)
_MAILERS = _split_phrases(
    "Desktop Mail 12, Webmail 4.1, Phone Mail 17, Bulk Sender 3, Script Mailer 6"
)
_FULL_WIDTH = {code: code + 0xFEE0 for code in range(ord("!"), ord("~") + 1)}


class _Sender(NamedTuple):
    address: str
    ip: str
    mailer: str
    link_host: str
    phrases: list[str]
    html_fraction: float


def simulate_mail(count: int, seed: int = 0) -> Iterator[tuple[bytes, bool]]:
    """Yield `count` pairs of a raw message and whether it is spam.

    For one `seed`, a shorter sequence is a prefix of a longer one.
    """
    rng = random.Random(seed)
    ham_senders = [
        _create_sender(rng, rng.choice((_WORK_PHRASES, _PERSONAL_PHRASES, _RETAIL_PHRASES)))
        for _ in range(300)
    ]
    campaigns = [_create_campaign(rng, ham_senders) for _ in range(6)]
    for message_index in range(count):
        is_spam = rng.random() < SPAM_FRACTION
        if is_spam:
            if rng.random() < 1 / MEAN_CAMPAIGN_MESSAGE_COUNT:
                campaigns = [*campaigns[1:], _create_campaign(rng, ham_senders)]
            sender = rng.choice(campaigns)
        else:
            sender = ham_senders[int(len(ham_senders) * rng.random() ** 3)]  # skewed to a few
        yield _generate_message(rng, sender, message_index, is_spam), is_spam


def _generate_word(rng: random.Random) -> str:
    return "".join(rng.choices(_SYLLABLES, k=rng.randint(2, 4)))


def _create_sender(rng: random.Random, phrases: list[str]) -> _Sender:
    own_domain = f"{_generate_word(rng)}.example"
    domain = rng.choice((own_domain, own_domain, "example.com", "example.net"))
    return _Sender(
        address=f"{rng.choice([*_LOCAL_PARTS, _generate_word(rng), _generate_word(rng)])}@{domain}",
        ip=f"{rng.choice(('192.0.2', '198.51.100', '203.0.113'))}.{rng.randint(1, 254)}",
        mailer=rng.choice(_MAILERS),
        link_host=f"www.{own_domain}",
        phrases=phrases,
        html_fraction=0.3 if phrases in (_WORK_PHRASES, _PERSONAL_PHRASES) else 0.8,
    )


def _create_campaign(rng: random.Random, ham_senders: list[_Sender]) -> _Sender:
    spam_phrases = rng.sample(rng.choice((_PHISHING_PHRASES, _PRIZE_PHRASES, _SALES_PHRASES)), 7)
    campaign = _create_sender(rng, spam_phrases + rng.sample(_RETAIL_PHRASES + _WORK_PHRASES, 3))
    if rng.random() < 0.25:  # a compromised account
        return rng.choice(ham_senders)._replace(
            phrases=campaign.phrases, link_host=campaign.link_host
        )
    return campaign


def _generate_sentence(rng: random.Random, sender: _Sender, is_spam: bool) -> str:
    noise_phrases = (
        _PHISHING_PHRASES
        + _PRIZE_PHRASES
        + _SALES_PHRASES
        + _WORK_PHRASES
        + _PERSONAL_PHRASES
        + _RETAIL_PHRASES
    )
    sources = rng.choices(
        (sender.phrases, _COMMON_PHRASES, noise_phrases), (3, 6, 1), k=rng.randint(1, 3)
    )
    text = " ".join([*map(rng.choice, sources), _generate_word(rng)]).capitalize()
    if is_spam and rng.random() < 0.1:
        return rng.choice((text.upper(), text.translate(_FULL_WIDTH), "\u200b".join(text)))
    return text


def _generate_message(
    rng: random.Random, sender: _Sender, message_index: int, is_spam: bool
) -> bytes:
    date = formatdate(START_TIME + 30 * message_index, usegmt=True)
    domain = sender.address.partition("@")[2]
    subject = _generate_sentence(rng, sender, is_spam)
    if not subject.isascii():
        subject = f"=?utf-8?b?{base64.b64encode(subject.encode()).decode()}?="
    headers = (
        f"Return-Path: <{sender.address}>\n"
        f"Received: from mx.example.org by store.example.org with LMTP; {date}\n"
        f"Received: from mail.{domain} (mail.{domain} [{sender.ip}])\n"
        f"\tby mx.example.org with ESMTPS id {rng.getrandbits(40):X}; {date}\n"
        f"From: {sender.address}\n"
        f"To: user{rng.randint(1, 50)}@example.org\n"
        f"Subject: {subject}\n"
        f"Date: {date}\n"
        f"Message-ID: <{rng.getrandbits(64):x}@{domain}>\n"
        f"X-Mailer: {sender.mailer}\n"
        "MIME-Version: 1.0\n"
    )
    return (headers + _generate_content(rng, sender, is_spam)).encode()


def _generate_content(rng: random.Random, sender: _Sender, is_spam: bool) -> str:
    sentence_count = 1 + int(rng.lognormvariate(2.5, 1))
    sentences = [_generate_sentence(rng, sender, is_spam) + "." for _ in range(sentence_count)]
    link = f"https://{sender.link_host}/{_generate_word(rng)}" if rng.random() < 0.6 else ""
    content = _encode_text_part(rng, "plain", "\n".join([*sentences, link]))
    if rng.random() < sender.html_fraction:
        markup = "".join(f'<p style="margin:8px;color:#333">{text}</p>\n' for text in sentences)
        markup += f'<a href="{link}">Read more</a>' if link else ""
        html = _encode_text_part(rng, "html", f"<html><body>{markup}</body></html>")
        content = _build_multipart("alternative", content, html)
    if rng.random() < 0.08:
        extension = rng.choice(("pdf", "zip", "zip") if is_spam else ("pdf", "pdf", "zip"))
        attachment = (
            f'Content-Type: application/{extension}; name="{_generate_word(rng)}.{extension}"\n'
            "Content-Transfer-Encoding: base64\n\n"
        )
        noise = base64.encodebytes(rng.randbytes(rng.randint(500, 20_000))).decode()
        content = _build_multipart("mixed", content, attachment + noise)
    return content


def _encode_text_part(rng: random.Random, subtype: str, text: str) -> str:
    if rng.random() < 0.2:
        encoding, body = "base64", base64.encodebytes(text.encode())
    else:
        encoding, body = "quoted-printable", quopri.encodestring(text.encode())
    return (
        f"Content-Type: text/{subtype}; charset=utf-8\n"
        f"Content-Transfer-Encoding: {encoding}\n\n{body.decode()}\n"
    )


def _build_multipart(subtype: str, *parts: str) -> str:
    body = "".join(f"--{subtype}\n{part}" for part in parts)
    return f"Content-Type: multipart/{subtype}; boundary={subtype}\n\n{body}--{subtype}--\n"
