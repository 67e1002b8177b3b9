"""Changes rules, lists and the review band of a running detector on real Kafka."""

import json
import subprocess

from benchmarks.harness.workers import ROOT, build_command, wait_for_assignments

STOLEN_RULE = {"name": "stolen", "when": "card in lists.stolen", "action": "block"}
LARGE_RULE = {"name": "large", "when": "quantity > 5", "action": "review"}


def write_rules(detector, *rules):
    tables = (
        "[[rules]]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in rule.items())
        for rule in rules
    )
    detector.configure(lists={"stolen": ["c0"]})
    detector.config_path.write_text("\n".join([detector.config_path.read_text(), *tables]))


def test_rules_and_lists_change_on_every_worker_and_survive_a_restart(deploy):
    detector, sent_count = deploy(partitions=2, labels=True), 0

    def decide_events(*events):
        """Send `events` to both partitions, and return their actions and rules."""
        nonlocal sent_count
        first_id = sent_count
        for partition in range(2):
            records = [
                event | {"id": id, "amount": 9} for id, event in enumerate(events, sent_count)
            ]
            detector.send_records(records, partition=partition)
            sent_count += len(events)
        decisions = detector.read_decisions(sent_count)
        results = [
            (decisions[id]["action"], decisions[id].get("rule"))
            for id in range(first_id, sent_count)
        ]
        assert results[: len(events)] == results[len(events) :]
        return results[: len(events)]

    write_rules(detector, STOLEN_RULE)
    old_worker = detector.start_worker()
    events = {"card": "c0"}, {"card": "c70000"}, {"card": "x", "quantity": 9}
    blocked, allowed, reviewed = ("block", "stolen"), ("allow", None), ("review", "large")
    assert decide_events(*events) == [blocked, allowed, allowed]

    keys = "\ufeff" + "".join(f"c{index}\r\n" for index in range(1, 100_000))
    command = build_command("list", "add", "stolen", "-c", detector.config_path)
    subprocess.run(command, cwd=ROOT, input=keys.encode(), check=True, timeout=120)
    detector.run_command("list", "remove", "stolen", "c0")
    assert "unknown list" in detector.run_command("list", "add", "stolem", "c0", status=2)
    assert "0 bytes" in detector.run_command("list", "add", "stolen", "", status=2)
    assert "review from 0.3" in detector.run_command("threshold", "--review", 0.3)
    assert "fixed at 0.9; review from 0.3" in detector.run_command("threshold", 0.9)

    write_rules(detector, STOLEN_RULE, LARGE_RULE | {"when": "profile.absent.count > 1"})
    assert "large" in detector.spawn_worker().wait_for_error(2)
    write_rules(detector, STOLEN_RULE, LARGE_RULE)
    new_worker = detector.spawn_worker()
    wait_for_assignments([old_worker, new_worker], [2, 2])
    assert decide_events(*events) == [allowed, blocked, reviewed]

    old_worker.stop()
    new_worker.stop()
    detector.start_worker()
    assert decide_events(*events) == [allowed, blocked, reviewed]
    assert detector.run_command("list", "show", "stolen", "c0", "c1") == "c1\n"
    assert "review from 0.3" in detector.run_command("status")
    assert "block, by the rule stolen" in detector.run_command("explain", 0)
    assert json.loads(detector.run_command("explain", 1, "--json"))["inputs"]["amount"] == 9
    assert "unknown or has expired" in detector.run_command("explain", "absent", status=1)
