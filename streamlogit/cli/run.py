import argparse
import asyncio
import signal
import sys
from pathlib import Path

lazy import uvloop

from streamlogit.config import load_config
lazy from streamlogit.daemon import logs
lazy from streamlogit.daemon.service import Daemon

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-c", "--config", type=Path, required=True)
    parser.add_argument(
        "--model", type=Path, help="start a new detector with this model, from `fit` or `replay`"
    )
    parser.add_argument(
        "--reconfigure",
        action="store_true",
        help="switch the detector to this config; workers that have the old one exit",
    )
    parser.add_argument(
        "--embedded", action="store_true", help="the broker is librdkafka's mock cluster"
    )


def run(arguments: argparse.Namespace) -> None:
    config = load_config(arguments.config)
    # The lazy imports are slow, and until they finish there is nothing to shut down.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    daemon = Daemon(
        config,
        model_path=arguments.model,
        reconfigure=arguments.reconfigure,
        is_embedded=arguments.embedded,
    )
    logs.configure_logging(config.name)

    async def run_daemon() -> None:
        for signal_number in STOP_SIGNALS:
            asyncio.get_running_loop().add_signal_handler(signal_number, daemon.stop)
        await daemon.run()

    # uvloop lowers the cost of each request. The other work is in batches, and gains nothing.
    asyncio.run(
        run_daemon(), loop_factory=uvloop.new_event_loop if config.server.is_enabled else None
    )
