"""The `[server]` section: synchronous decisions."""

import contextlib
import ipaddress
import re

from streamlogit.config.duration import parse_duration
from streamlogit.config.section import Section, require


class ServerConfig(Section, frozen=True):
    listen: str | None = None
    token_file: str | None = None
    timeout: str = "50ms"
    tls_certificate_file: str | None = None
    tls_key_file: str | None = None
    spamd_listen: str | None = None
    spamd_networks: tuple[str, ...] = ("127.0.0.0/8", "::1/128")

    def __post_init__(self) -> None:
        require(self.timeout_seconds > 0, f'timeout is "{self.timeout}"; expected more than zero')
        require(
            self.tls_certificate_file or not self.tls_key_file,
            "tls_key_file needs tls_certificate_file",
        )
        if self.spamd_listen:
            parse_address("spamd_listen", self.spamd_listen)
        for network in self.spamd_networks:
            try:
                ipaddress.ip_network(network, strict=False)
            except ValueError:
                raise ValueError(
                    f'spamd_networks has "{network}"; expected a network, like "10.0.0.0/8"'
                ) from None
        if self.listen:
            host, _ = parse_address("listen", self.listen)
            require(
                self.token_file or is_loopback(host),
                f'listen is "{self.listen}", which is not a loopback address, so token_file is'
                " required",
            )

    @property
    def is_enabled(self) -> bool:
        """Whether any protocol is served."""
        return bool(self.listen or self.spamd_listen)

    @property
    def timeout_seconds(self) -> float:
        return parse_duration(self.timeout)


def parse_address(key: str, address: str) -> tuple[str, int]:
    """Return the host and port of `address`, the value of the config key `key`."""
    match = re.fullmatch(r"(.+):(\d{1,5})", address)
    if not match or int(match[2]) >= 1 << 16:
        raise ValueError(f'{key} is "{address}"; expected a host and a port, like "127.0.0.1:8080"')
    return match[1].strip("[]"), int(match[2])


def is_loopback(host: str) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"
