"""The Grafana dashboard and the alert rules, checked by Prometheus's own tool."""

import json
import re
import subprocess

import pytest
from prometheus_client import REGISTRY

from cnnreg.service.requests import metrics  # noqa: F401
from cnnreg.service.requests.traffic import TrafficLog
from tests.http.support import CLASSIFY, PHOTO
from tests.servers import program
from tests.support import ROOT

pytestmark = pytest.mark.integration

ALERTS, DASHBOARD = ROOT / "deploy" / "alerts.yml", ROOT / "deploy" / "grafana-dashboard.json"
SUFFIXES = {"counter": ["_total"], "gauge": [""], "histogram": ["_bucket", "_sum", "_count"]}


def promtool(command, folder, content):
    (path := folder / "input.yml").write_text(json.dumps(content))
    done = subprocess.run([program("promtool"), command, "rules", path], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_dashboards_queries_are_valid(tmp_path):
    panels = json.loads(DASHBOARD.read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel.get("targets", ())]
    rules = [
        {"record": f"query{place}", "expr": query.replace("$__rate_interval", "1m")}
        for place, query in enumerate(queries)
    ]
    assert rules
    promtool("check", tmp_path, {"groups": [{"name": "dashboard", "rules": rules}]})


def test_each_alert_fires_on_its_trouble_and_on_no_other(tmp_path):
    calls = 'cnnreg_calls_total{{method="Classify", status="{}"}}'.format
    healthy = {
        'up{job="cnnreg"}': "1+0x60",
        calls("OK"): "0+100x60",
        calls("INVALID_ARGUMENT"): "0+100x60",
        'cnnreg_confidence_count{model="a:1"}': "0+100x60",
        'cnnreg_unfamiliar_total{model="a:1"}': "0+5x60",
        "cnnreg_restarts_total": "1+0x60",
    }
    troubles = {
        "CnnregDown": {'up{job="cnnreg"}': "0+0x60"},
        "CnnregCallsFail": {calls("INTERNAL"): "0+5x60"},
        "CnnregOverloaded": {calls("RESOURCE_EXHAUSTED"): "0+20x60"},
        "CnnregRestarting": {"cnnreg_restarts_total": "0+1x60"},
        "CnnregVersionFailsToLoad": {'cnnreg_load_failures_total{model="a:1"}': "0+6x60"},
        "CnnregRegistryUnreachable": {"cnnreg_registry_errors_total": "0+9x60"},
        "CnnregUnfamiliarImages": {'cnnreg_unfamiliar_total{model="a:1"}': "0+50x60"},
    }
    assert list(troubles) == re.findall(r"alert: (\w+)", ALERTS.read_text())
    firing = {"expr": 'count by (alertname) (ALERTS{alertstate="firing"})', "eval_time": "50m"}
    tests = [
        {
            "interval": "1m",
            "input_series": [{"series": name, "values": each} for name, each in (healthy | series).items()],
            "promql_expr_test": [
                firing | {"exp_samples": [{"labels": f'{{alertname="{alert}"}}', "value": 1}]}
            ],
        }
        for alert, series in troubles.items()
    ]
    promtool("test", tmp_path, {"rule_files": [str(ALERTS)], "tests": tests})


def test_every_metric_that_they_name_exists(server, http):
    """A server shows a metric only once it has a value, so the rarer ones come from their definitions."""
    http.post(CLASSIFY, content=PHOTO).raise_for_status()
    families = [*server.metric_families(), *REGISTRY.collect(), *TrafficLog().collect()]
    existing = {family.name + suffix for family in families for suffix in SUFFIXES.get(family.type, ())}
    named = set(re.findall(r"cnnreg_\w+", ALERTS.read_text() + DASHBOARD.read_text()))
    assert named
    assert named <= existing
