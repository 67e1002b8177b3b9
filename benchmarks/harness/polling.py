"""Port allocation and polling, for tests that run real processes."""

import random
import socket
import time

# Below the ephemeral range, so that an outgoing connection cannot take the port of a server
# that is restarting.
PORTS = iter(random.SystemRandom().sample(range(12000, 32000), 20000))


def find_free_port():
    for port in PORTS:
        if not is_port_in_use(port):
            return port
    raise RuntimeError("no free port")


def is_port_in_use(port):
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(("127.0.0.1", port))
        except OSError:
            return True
    return False


def wait_until(condition, description, timeout=120.0):
    """Poll `condition` and return its first true value, or raise after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"timed out after {timeout:g} s waiting for {description}")
        time.sleep(0.1)
    return result
