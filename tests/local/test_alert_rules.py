"""promtool runs the rules that `inferfleet monitoring` writes."""

import subprocess

import yaml

from tests.support.commands import invoke
from tests.support.prometheus import require_prometheus

FLEET = """\
name: lab
gateways:
  main: {hosts: [lb]}
groups:
  pool: {hosts: [a, b]}
services:
  llm: {group: pool, engine: llamacpp, model: /m.gguf, workload: {limits: {ttft_ms: 3000}}}
  more: {group: pool, engine: llamacpp, model: /n.gguf, port: 9000, gateway: main}
"""
ONE = 'fleet="lab", host="a", service="llm", replica="0"'
HOST = 'fleet="lab", host="a"'
LB = 'fleet="lab", gateway="main", host="lb"'


def serving(verified="1x40"):
    return {
        f"inferfleet_replica_verified{{{ONE}}}": verified,
        f"inferfleet_replica_expected{{{ONE}}}": "1x40",
    }


def load(running, waiting, progress):
    """An engine's own names, with a queue that stands and a counter that stands too."""
    values = {running: "4x40", waiting: "9x40", progress: "500x40"}
    return serving() | {f"{name}{{{ONE}}}": series for name, series in values.items()}


def releases(*pairs):
    labels = (
        f'fleet="lab", host="{h}", service="llm", release="{r}", revision="{v}"'
        for h, r, v in pairs
    )
    expected = (f'fleet="lab", host="{host}", service="llm", replica="0"' for host, *_ in pairs)
    series = [f"inferfleet_release_info{{{one}}}" for one in labels]
    return dict.fromkeys(
        series + [f"inferfleet_replica_expected{{{one}}}" for one in expected], "1x40"
    )


def first_tokens(engine, quick):
    name = f"{engine}:time_to_first_token_seconds_bucket"
    buckets = {"1.0": f"0+{quick}x40", "10.0": "0+10x40", "+Inf": "0+10x40"}
    return {f'{name}{{{ONE}, le="{edge}"}}': series for edge, series in buckets.items()}


def backends(*counts):
    labels = (f'{LB}, service="more", proxy="more:{n}"' for n in range(len(counts)))
    names = [
        f"haproxy_backend_active_servers{{{one}}}" for one in (*labels, f'{LB}, proxy="teams"')
    ]
    return {name: f"{count}x40" for name, count in zip(names, (*counts, 0), strict=True)}


def replies(good, bad):
    name = f'haproxy_backend_http_responses_total{{{LB}, service="more", code="%s"}}'
    return {name % "2xx": f"0+{good}x40", name % "5xx": f"0+{bad}x40"}


ENGINES = {
    "vllm": (
        "vllm:num_requests_running",
        "vllm:num_requests_waiting",
        "vllm:generation_tokens_total",
    ),
    "fastdeploy": tuple(
        f"fastdeploy:{name}"
        for name in ("num_requests_running", "num_requests_queuing", "generation_tokens_total")
    ),
    "sglang": ("sglang:num_running_reqs", "sglang:num_queue_reqs", "sglang:realtime_tokens_total"),
    "tgi": ("tgi_batch_current_size", "tgi_queue_size", "tgi_batch_inference_success"),
    "llamacpp": (
        "llamacpp:requests_processing",
        "llamacpp:requests_deferred",
        "llamacpp:n_decode_total",
    ),
}
DEPLOYING = {f"inferfleet_deploying{{{HOST}}}": "1x40"}
UNSCRAPED = {f'up{{job="inferfleet-lab-hosts", {HOST}}}': "1x5 0x35"}
MIXED = releases(("a", "r1", "v1"), ("b", "r2", "v2"))
# A sample a minute, and the alerts that fire after half an hour.
CASES = {
    "idle": (serving() | {f"{name}{{{ONE}}}": "0x40" for name in ENGINES["vllm"]}, []),
    "a hang between two scrapes": (
        {f"inferfleet_watchdog_hangs_total{{{ONE}}}": "0x25 1x15"},
        ["ReplicaHung"],
    ),
    "an old hang": ({f"inferfleet_watchdog_hangs_total{{{ONE}}}": "0x5 1x35"}, []),
    "a long wait for a restart": (
        {f'inferfleet_watchdog_verdict{{{ONE}, verdict="hung"}}': "1x40"},
        ["ReplicaHung"],
    ),
    "a long prompt": (
        load(*ENGINES["vllm"]) | {f"vllm:kv_cache_usage_perc{{{ONE}}}": "0+0.02x40"},
        [],
    ),
    "frozen": (
        serving() | {f'up{{job="inferfleet-lab-engines", {ONE}}}': "0x40"},
        ["ReplicaStalled"],
    ),
    "down": (serving(verified="1x20 0x20"), ["ReplicaDown"]),
    "a quick restart": (serving(verified="1x27 0x13"), []),
    "down for a deploy": (serving(verified="0x40") | DEPLOYING, []),
    "stopped": (serving(verified="0x40") | {f"inferfleet_replica_expected{{{ONE}}}": "0x40"}, []),
    "a dead host": (
        UNSCRAPED | {f'inferfleet_drained{{{HOST}, service="llm"}}': "0x5"},
        ["HostDown"],
    ),
    "a drained host that is off": (
        UNSCRAPED | {f'inferfleet_drained{{{HOST}, service="llm"}}': "1x5"},
        [],
    ),
    "slow, with no histogram": (
        {f"inferfleet_watchdog_token_seconds{{{ONE}}}": "4x40"},
        ["ReplicaSlow"],
    ),
    "within its own limit": ({f"inferfleet_watchdog_token_seconds{{{ONE}}}": "2.5x40"}, []),
    "quick": (first_tokens("vllm", quick=10), []),
    "a failed card": (
        {f'inferfleet_card_failed{{{HOST}, card="3"}}': "0x20 1x20"},
        ["CardFailing"],
    ),
    "mixed": (MIXED, ["MixedReleases"]),
    "mixed in a rollout": (MIXED | DEPLOYING, []),
    "mixed, but for a stop": (MIXED | {f"inferfleet_replica_expected{{{ONE}}}": "0x40"}, []),
    "off for a new driver": (UNSCRAPED | {f"inferfleet_deploying{{{HOST}}}": "1x5"}, []),
    "unequal hosts": (releases(("a", "r1", "v1"), ("b", "r2", "v1")), []),
    "a host with no revision": (releases(("a", "r1", ""), ("b", "r1", "v1")), []),
    "a dead gateway": ({f'up{{job="inferfleet-lab-gateways", {LB}}}': "1x5 0x35"}, ["GatewayDown"]),
    "a gateway that is shut out": (backends(0), ["GatewayHasNoReplica"]),
    "an empty backend beside a full one": (backends(0, 2), []),
    "the only replica is deployed": (backends(0) | DEPLOYING, []),
    "a tenth of the replies fail": (replies(good=90, bad=10), ["GatewayErrors"]),
    "a hundredth fail": (replies(good=99, bad=1), []),
    "another fleet": ({'inferfleet_card_failed{fleet="other", host="a", card="3"}': "1x40"}, []),
}
for engine, names in ENGINES.items():
    _, waiting, progress = (f"{name}{{{ONE}}}" for name in names)
    busy = load(*names) | {progress: "0+100x40"}
    CASES[f"{engine} stalls"] = (load(*names), ["ReplicaStalled"])
    CASES[f"{engine} is busy"] = (busy, [])
    CASES[f"{engine} falls behind"] = (busy | {waiting: "1+3x40"}, ["QueueGrowing"])
for engine in ("vllm", "fastdeploy", "sglang"):
    CASES[f"{engine} is slow"] = (first_tokens(engine, quick=1), ["ReplicaSlow"])


def test_each_alert_fires_when_it_should_and_no_other_does(tmp_path):
    require_prometheus()
    (tmp_path / "fleet.yaml").write_text(FLEET)
    invoke("monitoring", tmp_path / "fleet.yaml", "--out", tmp_path, "--interval", "60")

    def case(name, series, alerts):
        firing = [{"labels": f'{{alertname="Inferfleet{one}"}}', "value": 1} for one in alerts]
        query = 'count by (alertname) (ALERTS{alertstate="firing"})'
        return {
            "name": name,
            "interval": "1m",
            "input_series": [{"series": key, "values": values} for key, values in series.items()],
            "promql_expr_test": [{"expr": query, "eval_time": "30m", "exp_samples": firing}],
        }

    tests = {
        "rule_files": ["rules.yml"],
        "tests": [case(name, *one) for name, one in CASES.items()],
    }
    (tmp_path / "tests.yml").write_text(yaml.dump(tests))

    for command in (["check", "config", "prometheus.yml"], ["test", "rules", "tests.yml"]):
        done = subprocess.run(["promtool", *command], cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
