import argparse
import asyncio
import sys
from pathlib import Path

from streamlogit.cli.inputs import add_source_arguments, get_source, override_files_config
from streamlogit.client import traffic
from streamlogit.config import Config, load_config, parse_duration
from streamlogit.errors import InputError, StreamlogitError
from streamlogit.offline.files.reader import FileReader
from streamlogit.offline.progress import open_progress_bar

MAX_SIMULATED_COUNT = 20_000_000


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-c", "--config", type=Path, required=True)
    add_source_arguments(parser)
    parser.add_argument(
        "--labels", type=Path, metavar="FILE", help="put these rows on the labels topic"
    )
    parser.add_argument(
        "--label-delay",
        default="0",
        metavar="DURATION",
        help="move each row's label to the labels topic, timed this much later, such as 7d",
    )
    parser.add_argument(
        "--simulate", type=int, metavar="N", help="send N simulated payments or mails, not a file"
    )
    parser.add_argument("--seed", type=int, default=0, help="of the simulation")
    parser.add_argument(
        "--no-faults",
        action="store_true",
        help="simulate complete, punctual labels and no redelivered or misdated events",
    )
    parser.add_argument(
        "--rate", type=float, metavar="N", help="events a second (default: unlimited)"
    )


def run(arguments: argparse.Namespace) -> None:
    config = load_config(arguments.config)
    label_delay = parse_duration(arguments.label_delay)
    has_events = bool(arguments.file or arguments.spam or arguments.ham)
    _validate_arguments(arguments, config, has_events, label_delay)
    files = override_files_config(arguments, config.files)
    burst_size = traffic.compute_burst_size(arguments.rate)
    inputs = []
    if arguments.labels:
        inputs.append(traffic.read_label_traffic(arguments.labels, config, files))
    if (count := arguments.simulate) is not None:
        inputs.append(
            traffic.simulate_traffic(
                config, count, burst_size, arguments.seed, not arguments.no_faults
            )
        )
    elif has_events or not inputs:
        reader = FileReader(get_source(arguments), config.settings, files, every_column=True)
        inputs.append(traffic.read_event_traffic(reader, config, burst_size, label_delay))
    sys.stderr.writelines(f"{warning}\n" for source in inputs for warning in source.warnings)
    with open_progress_bar(sys.stderr) as report_progress:
        sender = asyncio.run(traffic.send_traffic(config, inputs, arguments.rate, report_progress))
    line = f"Events sent to {config.kafka.events}: {sender.event_count:,}"
    if sender.label_count:
        line += f"; labels sent to {config.kafka.labels}: {sender.label_count:,}"
    print(line)
    if ids := sender.oversized_ids:
        raise StreamlogitError(
            f"{len(ids):,} records were larger than the topic's max.message.bytes"
            f" and were not sent: {', '.join(map(ascii, ids[:20]))}"
        )


def _validate_arguments(
    arguments: argparse.Namespace, config: Config, has_events: bool, label_delay: float
) -> None:
    if not config.kafka.events:
        raise InputError(f"{arguments.config}: kafka.events, the topic of events, is not set")
    if (arguments.labels or label_delay) and not config.kafka.labels:
        raise InputError("--labels and --label-delay need kafka.labels, the topic of labels")
    if label_delay and not config.events.time:
        raise InputError("--label-delay needs events.time")
    if arguments.rate is not None and not arguments.rate > 0:
        raise InputError(f"--rate is {arguments.rate:g}; expected a number above 0")
    if (count := arguments.simulate) is None:
        return
    if has_events or label_delay:
        raise InputError("--simulate cannot be combined with an input file or --label-delay")
    if not 0 < count <= MAX_SIMULATED_COUNT:
        raise InputError(f"--simulate is {count:,}; expected 1 to {MAX_SIMULATED_COUNT:,}")
    if arguments.seed < 0:
        raise InputError(f"--seed is {arguments.seed}; expected at least 0")
