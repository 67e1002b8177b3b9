import re

import numpy as np
import pytest

from tests.support.backtests import ROWS

POLICY = """
[threshold]
value = 0.8
review = 0.2
holdout = 0.1
[[rules]]
name = "large<b>"
when = "amount > 3000 and country != 'NA'"
action = "review"
"""


def test_summary_and_report_give_volume_precision_and_money_by_rule_and_band(run_replay, directory):
    decisions, summary = run_replay(ROWS, "--report r.html", POLICY)
    ready, scores, holdouts = (np.array(decisions[name]) for name in ("ready", "score", "holdout"))
    labels, amounts = (np.array([row[name] for row in ROWS]) for name in ("label", "amount"))
    by_rule = np.array([row["amount"] > 3000 and row["country"] != "NA" for row in ROWS])
    assert [rule is not None for rule in decisions["rule"]] == by_rule.tolist()
    groups = {
        ("review", "rule large<b>"): by_rule,
        ("block", "model"): ~by_rule & (scores >= 0.8) & ~holdouts,
        ("review", "model"): ~by_rule & (scores >= 0.2) & (scores < 0.8),
        ("allow", "holdout"): holdouts,
        ("allow", "model"): ~by_rule & (scores < 0.2),
    }
    page = (directory / "r.html").read_text()
    for (action, source), mask in groups.items():
        assert set(np.array(decisions["action"])[mask & ready]) == {action}
        cells = re.search(rf"^{action} +{source} +(\S+) +(\S+) +(\S+)", summary, re.MULTILINE)
        expected = (mask & ready).sum(), labels[mask & ready].sum(), labels[mask & ready].mean()
        actual = [float(cell.replace(",", "")) for cell in cells.groups()]
        assert actual == pytest.approx(expected, abs=1e-4)
        escaped = source.replace("<b>", "&lt;b&gt;")
        row = re.search(f"<td>{escaped}</td><td>{action}</td>.*?</tr>", page)[0]
        assert f"<td>{amounts[mask & ready & (labels == 1)].sum():,.0f}</td>" in row
