"""The example alert rules, evaluated by Prometheus' own promtool."""

import json
import subprocess
from pathlib import Path

import pytest
import yaml

from tests.server.helpers import PATIENCE
from tests.support.tools import tool

RULES = Path(__file__).parents[2] / "deploy/alerts.yaml"
ENGINE = 'engine="policy"'

# One sample a minute for 20 minutes: each series when healthy.
HEALTHY = {
    f"weighbridge_engine_failing{{{ENGINE}}}": "0x20",
    f'weighbridge_checks_total{{{ENGINE},verdict="fail"}}': "0x20",
    f'weighbridge_checks_total{{{ENGINE},verdict="pass"}}': "0+5x20",
    f"weighbridge_engine_poisoned{{{ENGINE}}}": "0x17 1x2",  # A reload test is under way.
    f"weighbridge_last_good_check_age_seconds{{{ENGINE}}}": "0+60x20",
    f"weighbridge_engine_ranks{{{ENGINE}}}": "8x20",
    f"weighbridge_engine_ranks_connected{{{ENGINE}}}": "8x18 7x1",  # A rank is dialling again.
    f"weighbridge_engine_guarded{{{ENGINE}}}": "1x20",
    f"weighbridge_engine_verified{{{ENGINE}}}": "1x18 0x1",  # An update is being verified.
    f"weighbridge_unverified_updates_total{{{ENGINE}}}": "2x20",
    f"weighbridge_engine_lag_seconds{{{ENGINE}}}": "0x19 20",
    f"weighbridge_engine_quarantined{{{ENGINE}}}": "0x18 1x1",
    f'weighbridge_repairs_total{{{ENGINE},outcome="repaired"}}': "0x9 1x10",
    "weighbridge_webhook_backlog": "0x19 1",
    "weighbridge_store_failures_total": "3x20",
    'up{job="weighbridge"}': "1x20",
}
TROUBLE = {
    "WeightsWrong": (f"weighbridge_engine_failing{{{ENGINE}}}", "0x19 1"),
    "WeightsWereWrong": (f'weighbridge_checks_total{{{ENGINE},verdict="fail"}}', "0x9 1x10"),
    "EnginePoisoned": (f"weighbridge_engine_poisoned{{{ENGINE}}}", "0x5 1x14"),
    "NoRecentGoodCheck": (f"weighbridge_last_good_check_age_seconds{{{ENGINE}}}", "3000+60x20"),
    "RanksMissing": (f"weighbridge_engine_ranks_connected{{{ENGINE}}}", "8x9 7x10"),
    "GuardedButUnverified": (f"weighbridge_engine_verified{{{ENGINE}}}", "1x2 0x17"),
    "UpdatesUnverified": (f"weighbridge_unverified_updates_total{{{ENGINE}}}", "2x9 9x10"),
    "EngineLagging": (f"weighbridge_engine_lag_seconds{{{ENGINE}}}", "0+20x20"),
    "LongQuarantine": (f"weighbridge_engine_quarantined{{{ENGINE}}}", "0x5 1x14"),
    "RepairNeedsHelp": (f'weighbridge_repairs_total{{{ENGINE},outcome="resend"}}', "0x9 1x10"),
    "WebhookBehind": ("weighbridge_webhook_backlog", "0x5 3x14"),
    "StoreFailing": ("weighbridge_store_failures_total", "3x18 4x1"),
    "DaemonDown": ('up{job="weighbridge"}', "1x15 0x4"),
}


def test_every_rule_has_a_case():
    assert {rule["alert"] for rule in yaml.safe_load(RULES.read_text())["groups"][0]["rules"]} == set(TROUBLE)


@pytest.mark.parametrize("alert", [None, *TROUBLE])
def test_each_trouble_fires_its_alert_and_no_other(alert, tmp_path):
    series = HEALTHY | dict([TROUBLE[alert]] if alert else [])
    firing = {
        "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
        "eval_time": "20m",
        "exp_samples": [{"labels": f'{{alertname="{alert}"}}', "value": 1}] if alert else [],
    }
    inputs = [{"series": name, "values": values} for name, values in series.items()]
    case = {"interval": "1m", "input_series": inputs, "promql_expr_test": [firing]}
    (tmp_path / "case.yaml").write_text(yaml.safe_dump({"rule_files": [str(RULES)], "tests": [case]}))
    command = [tool("promtool"), "test", "rules", tmp_path / "case.yaml"]
    ran = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert ran.returncode == 0, ran.stdout + ran.stderr


def test_each_query_of_the_dashboard_parses(tmp_path):
    panels = json.loads(RULES.with_name("dashboard.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel["targets"]]
    rules = [{"record": f"query_{number}", "expr": query} for number, query in enumerate(queries)]
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump({"groups": [{"name": "dashboard", "rules": rules}]}))
    ran = subprocess.run([tool("promtool"), "check", "rules", tmp_path / "rules.yaml"], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout + ran.stderr
