import email
import email.policy
import re

from streamlogit.offline.simulation.mail_simulator import simulate_mail
from streamlogit.serde.mail.parts import parse_mail


def test_seed_determines_messages():
    assert list(simulate_mail(20, seed=1)) == list(simulate_mail(50, seed=1))[:20]
    assert list(simulate_mail(20, seed=1)) != list(simulate_mail(20, seed=2))


def test_messages_are_well_formed():
    for raw, _ in simulate_mail(100, seed=3):
        message = email.message_from_bytes(raw, policy=email.policy.strict)
        assert message.get_body(("plain",)).get_content().strip()


def test_all_hosts_are_reserved():
    for raw, _ in simulate_mail(300, seed=4):
        hosts = re.findall(rb"(?:@|://)([\w.-]+)", b" ".join(parse_mail(raw).parts))
        assert hosts
        assert all(re.search(rb"(\.example|^example\.(com|net|org))$", host) for host in hosts)


def test_sender_does_not_determine_label():
    senders = {True: set(), False: set()}
    for raw, is_spam in simulate_mail(2000, seed=5):
        senders[is_spam].add(parse_mail(raw).fields["sender_address"])
    assert senders[True] & senders[False]
