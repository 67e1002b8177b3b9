"""Runs Debian's mail servers from a temporary directory, on loopback only and with no DNS."""

import contextlib
import os
import re
import signal
import socket
import subprocess
from pathlib import Path
from typing import NamedTuple

from benchmarks.harness.polling import find_free_port, wait_until

MAIL_DOCS_PATH = Path(__file__).parents[2] / "docs/mail.md"
POSTFIX_SERVICES = """inet n - n - - smtpd
postlog unix-dgram n - n - 1 postlogd
cleanup unix n - n - 0 cleanup
qmgr unix n - n 300 1 qmgr
rewrite unix - - n - - trivial-rewrite
bounce unix - - n - 0 bounce
defer unix - - n - 0 bounce
trace unix - - n - 0 bounce
lmtp unix - - n - - lmtp
discard unix - - n - - discard
anvil unix - - n - 1 anvil
proxymap unix - - n - - proxymap
scache unix - - n - 1 scache
"""


class MailPorts(NamedTuple):
    smtp: int
    imap: int


def is_listening(port):
    with socket.socket() as connection:
        return connection.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def run_server(command, directory, port):
    """Run `command` in its own process group until the block exits, once it listens on `port`."""
    log_path = directory / f"{Path(command[0]).name}.log"
    with log_path.open("w") as log:
        process = subprocess.Popen(
            list(map(str, command)), stdout=log, stderr=log, start_new_session=True
        )

    def is_ready():
        assert process.poll() is None, log_path.read_text()
        return is_listening(port)

    try:
        wait_until(is_ready, f"{command[0]} to listen")
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGTERM)
        process.wait(30)


@contextlib.contextmanager
def run_redis(directory):
    port = find_free_port()
    command = ["redis-server", "--bind", "127.0.0.1", "--port", port, "--save", ""]
    with run_server([*command, "--dir", directory], directory, port):
        yield port


@contextlib.contextmanager
def run_rspamd(directory, redis_port):
    """Run rspamd with only its Bayes classifier. Yield its scanner and controller ports."""
    scanner_port, controller_port = find_free_port(), find_free_port()
    with socket.socket(type=socket.SOCK_DGRAM) as unused_resolver:
        unused_resolver.bind(("127.0.0.1", 0))
        (directory / "rspamd.conf").write_text(f"""
            options {{
                pidfile = "{directory}/rspamd.pid"; tempdir = "{directory}";
                hs_cache_dir = "{directory}"; filters = ""; disable_monitoring = true;
                history_rows = 2; url_tld = "/usr/share/rspamd/effective_tld_names.dat";
                dns {{ nameserver = ["127.0.0.1:{unused_resolver.getsockname()[1]}"]; }}
            }}
            lang_detection {{ languages_enable = ["en"]; }}
            logging {{ type = "console"; level = "error"; }}
            actions {{ reject = 15; }}
            group "statistics" {{
                symbols {{ BAYES_SPAM {{ weight = 5.1; }} BAYES_HAM {{ weight = -3; }} }}
            }}
            classifier "bayes" {{
                tokenizer {{ name = "osb"; }}
                backend = "redis"; servers = "127.0.0.1:{redis_port}"; new_schema = true;
                cache {{ type = "redis"; }}
                min_tokens = 11; min_learns = 100;
                statfile {{ symbol = "BAYES_HAM"; spam = false; }}
                statfile {{ symbol = "BAYES_SPAM"; spam = true; }}
            }}
            worker "normal" {{ bind_socket = "127.0.0.1:{scanner_port}"; count = 1; }}
            worker "controller" {{
                bind_socket = "127.0.0.1:{controller_port}"; secure_ip = "127.0.0.1";
            }}
        """)
        command = ["rspamd", "--no-fork", "--insecure", "-c", directory / "rspamd.conf"]
        variables = [f"--var={name}={directory}" for name in ("DBDIR", "RUNDIR", "LOGDIR")]
        with run_server(command + variables, directory, scanner_port):
            yield scanner_port, controller_port


def read_documented_file(name):
    """Return the code block of docs/mail.md whose first comment is `name`."""
    blocks = re.findall(r"(?ms)^```\w*\n(.*?)^```", MAIL_DOCS_PATH.read_text())
    (block,) = (block for block in blocks if re.search(rf"(?m)^# \S*{re.escape(name)}$", block))
    return block


@contextlib.contextmanager
def run_documented_recipe(directory, spamd_port):
    """Run Postfix, spamass-milter and Dovecot as docs/mail.md configures them. Needs root.

    They accept mail for any user at example.org, whose password is "secret". `directory` must be
    readable by all users.
    """
    smtp_port, imap_port, lmtp_port, milter_port = (find_free_port() for _ in range(4))

    def load_file(name):
        text = read_documented_file(name).replace("/etc/dovecot/streamlogit", str(directory))
        text = text.replace("-p 1783", f"-p {spamd_port}")
        return text.replace("unix:/spamass/spamass.sock", f"inet:127.0.0.1:{milter_port}")

    for name in ("junk.sieve", "report.sieve", "report"):
        (directory / name).write_text(load_file(f"/{name}"))
    (directory / "report").chmod(0o755)
    for name in ("home", "queue", "postfix"):
        (directory / name).mkdir()
    (directory / "home").chmod(0o777)
    (directory / "dovecot.conf").write_text(
        f"""
        base_dir = {directory}/run
        state_dir = {directory}/run
        log_path = /dev/stderr
        listen = 127.0.0.1
        protocols = imap lmtp
        ssl = no
        mail_location = maildir:~/Maildir
        passdb {{
            driver = static
            args = password=secret
        }}
        userdb {{
            driver = static
            args = uid=nobody gid=nogroup home={directory}/home/%n
        }}
        service imap-login {{
            inet_listener imap {{
                port = {imap_port}
            }}
        }}
        service lmtp {{
            inet_listener lmtp {{
                port = {lmtp_port}
            }}
        }}
        """
        + load_file("90-streamlogit.conf")
    )
    (directory / "postfix/main.cf").write_text(
        "compatibility_level = 3.6\nmyhostname = mx.example.org\nmydestination =\nalias_maps =\n"
        "inet_interfaces = 127.0.0.1\ninet_protocols = ipv4\nsmtpd_peername_lookup = no\n"
        "smtp_dns_support_level = disabled\nlmtp_dns_support_level = disabled\n"
        "default_transport = discard\nrelay_transport = discard\n"
        f"queue_directory = {directory}/queue\ndata_directory = {directory}/data\n"
        f"maillog_file = {directory}/mail.log\nmaillog_file_prefixes = {directory}\n"
        "virtual_mailbox_domains = example.org\n"
        f"virtual_transport = lmtp:inet:[127.0.0.1]:{lmtp_port}\n" + load_file("main.cf")
    )
    (directory / "postfix/master.cf").write_text(f"127.0.0.1:{smtp_port} {POSTFIX_SERVICES}")
    milter_options = re.search(r'OPTIONS="(.*)"', load_file("spamass-milter"))[1].split()
    milter = ["spamass-milter", "-p", f"inet:{milter_port}@127.0.0.1", *milter_options]
    dovecot_config = ["-c", directory / "dovecot.conf"]
    postfix = ["postfix", "-c", directory / "postfix"]
    with (
        run_server(milter, directory, milter_port),
        run_server(["dovecot", "-F", *dovecot_config], directory, imap_port),
    ):
        subprocess.run(["sievec", *dovecot_config, directory], check=True)
        subprocess.run([*postfix, "start"], check=True, capture_output=True)
        try:
            wait_until(lambda: is_listening(smtp_port), "Postfix to listen")
            yield MailPorts(smtp_port, imap_port)
        finally:
            subprocess.run([*postfix, "stop"], check=True, capture_output=True)
