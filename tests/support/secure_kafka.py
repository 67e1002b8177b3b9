"""Apache Kafka with TLS, mutual TLS and SASL listeners, which enforces ACLs.

Clients of the PLAINTEXT and TLS listeners are anonymous superusers. EXPIRING is a SASL listener
whose sessions expire after a few seconds, and MISLEADING advertises a closed port.
"""

import re
import subprocess
import uuid
from pathlib import Path

import trustme
from confluent_kafka.admin import (
    AclBinding,
    AclOperation,
    ScramCredentialInfo,
    ScramMechanism,
    UserScramCredentialUpsertion,
)
from cryptography.hazmat.primitives import serialization

from benchmarks.harness.kafka import KafkaCluster
from benchmarks.harness.polling import find_free_port

USER = "detector"
PASSWORD = "correct-horse-7f3a"
LOGIN = "org.apache.kafka.common.security.{} required {};"
PROTOCOLS = {
    "TLS": "SSL",
    "MUTUAL": "SSL",
    "SASL": "SASL_SSL",
    "EXPIRING": "SASL_SSL",
    "MISLEADING": "PLAINTEXT",
}
SESSION_SECONDS = 4
SECURITY_PAGE = Path(__file__).parents[2] / "docs/security.md"
RESOURCE_TYPES = {"Topic": "TOPIC", "Group": "GROUP", "TransactionalId": "TRANSACTIONAL_ID"}


class SecureCluster(KafkaCluster):
    def __init__(self):
        super().__init__()
        self.ports = {name: find_free_port() for name in PROTOCOLS}
        self.closed_port = find_free_port()
        advertised = self.ports | {
            "PLAINTEXT": self.brokers[0].port,
            "MISLEADING": self.closed_port,
        }
        self.authority = create_minimal_authority(self.directory)
        self.ca_file = str(self.directory / "ca.pem")
        self.authority.cert_pem.write_to_path(self.ca_file)
        key_store = self.directory / "broker.pem"
        key_store.write_bytes(encode_pem(self.authority.issue_cert("127.0.0.1")))
        sasl = "listener.name.sasl.{}.sasl.jaas.config"
        scram = LOGIN.format("scram.ScramLoginModule", "")
        self.properties = {
            "advertised.listeners": ",".join(
                f"{name}://127.0.0.1:{port}" for name, port in advertised.items()
            ),
            "ssl.keystore.type": "PEM",
            "ssl.keystore.location": key_store,
            "ssl.truststore.type": "PEM",
            "ssl.truststore.location": self.ca_file,
            "ssl.principal.mapping.rules": "RULE:^.*CN=([^,]*).*$/$1/,DEFAULT",
            "listener.name.mutual.ssl.client.auth": "required",
            "sasl.enabled.mechanisms": "PLAIN,SCRAM-SHA-256,SCRAM-SHA-512,OAUTHBEARER",
            sasl.format("oauthbearer"): LOGIN.format(
                "oauthbearer.OAuthBearerLoginModule", 'unsecuredLoginStringClaim_sub="broker"'
            ),
            sasl.format("plain"): LOGIN.format(
                "plain.PlainLoginModule", f'user_{USER}="{PASSWORD}"'
            ),
            sasl.format("scram-sha-256"): scram,
            sasl.format("scram-sha-512"): scram,
            "listener.name.expiring.sasl.enabled.mechanisms": "SCRAM-SHA-512",
            "listener.name.expiring.scram-sha-512.sasl.jaas.config": scram,
            "listener.name.expiring.scram-sha-512.connections.max.reauth.ms": SESSION_SECONDS
            * 1000,
            "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
            "super.users": "User:ANONYMOUS",
        }

    def __enter__(self):
        super().__enter__()
        admin = self.create_admin()
        for mechanism in (ScramMechanism.SCRAM_SHA_256, ScramMechanism.SCRAM_SHA_512):
            info = ScramCredentialInfo(mechanism, 4096)
            change = UserScramCredentialUpsertion(USER, info, PASSWORD.encode())
            admin.alter_user_scram_credentials([change])[USER].result(timeout=60)
        self._wait_until_applied()
        return self

    def get_listeners(self, broker):
        secured = {name: (PROTOCOLS[name], port) for name, port in self.ports.items()}
        return super().get_listeners(broker) | secured

    def grant_documented_acls(self, detector, omitted_type=None):
        """Grant the ACLs listed in docs/security.md, except on resources of `omitted_type`."""
        table = re.findall(r"^\| (\w+) \| `(\S+)` \| (.*) \|$", SECURITY_PAGE.read_text(), re.M)
        names = {"EVENTS": detector.events, "LABELS": detector.labels, "FLAGS": detector.flags}
        bindings = [
            AclBinding(
                RESOURCE_TYPES[kind],
                names.get(name) or name.replace("NAME", detector.name),
                "LITERAL",
                f"User:{USER}",
                "*",
                AclOperation[re.sub(r"(?<=.)([A-Z])", r"_\1", operation).upper()],
                "ALLOW",
            )
            for kind, name, operations in table
            if kind in RESOURCE_TYPES.keys() - {omitted_type}
            for operation in operations.split(", ")
        ]
        admin = self.create_admin()
        for created in admin.create_acls(bindings).values():
            created.result(timeout=60)
        self._wait_until_applied()

    def _wait_until_applied(self):
        """Wait for earlier metadata changes by creating a topic: they are applied in order."""
        self.create_topic(f"applied-{uuid.uuid4().hex}")

    def get_tls_settings(self, listener="TLS"):
        """Return the `[kafka]` settings that connect to `listener` over TLS."""
        return {
            "bootstrap_servers": f"127.0.0.1:{self.ports[listener]}",
            "security_protocol": "SSL",
            "tls_ca_file": self.ca_file,
        }

    def create_mutual_tls_settings(self, authority=None):
        identity = (authority or self.authority).issue_cert(f"{USER}.test", common_name=USER)
        path = self.directory / f"client-{uuid.uuid4().hex}.pem"
        path.write_bytes(encode_pem(identity))
        return self.get_tls_settings("MUTUAL") | {"tls_certificate_file": str(path)}

    def get_sasl_settings(self, mechanism="SCRAM-SHA-512", password=PASSWORD, listener="SASL"):
        return self.get_tls_settings(listener) | {
            "security_protocol": "SASL_SSL",
            "sasl_mechanism": mechanism,
            "sasl_username": USER,
            "sasl_password": password,
        }

    def get_oauth_settings(self, **token_settings):
        protocol = {"security_protocol": "SASL_SSL", "sasl_mechanism": "OAUTHBEARER"}
        return self.get_tls_settings("SASL") | protocol | token_settings


def create_minimal_authority(directory):
    """Return a CA from a plain `openssl req -x509`, which lacks the key usage extension."""
    key, certificate = directory / "ca.key", directory / "ca.crt"
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=test-ca"]
    subprocess.run([*command, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    return trustme.CA.from_pem(certificate.read_bytes(), key.read_bytes())


def encode_pem(identity, password=None):
    """Return the certificate and key of `identity` as PEM with a PKCS #8 key, for Kafka."""
    key = serialization.load_pem_private_key(identity.private_key_pem.bytes(), None)
    encryption = (
        serialization.BestAvailableEncryption(password.encode())
        if password
        else serialization.NoEncryption()
    )
    key_pem = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, encryption
    )
    return key_pem + identity.cert_chain_pems[0].bytes()
