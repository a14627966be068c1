"""The options of `inferfleet load`, which measures any server by its URL."""

import json
import re
from pathlib import Path
from typing import Any

import click

from inferfleet.cli.options import AMOUNT, cost_option, examples
from inferfleet.probe.stats.presets import PRESETS

_COUNT = click.IntRange(1, 10_000_000)
MAX_CONCURRENCY = 65_536


def _levels(ctx: click.Context, param: click.Parameter, text: str | None) -> list[int]:
    level = click.IntRange(1, MAX_CONCURRENCY)
    words: list[Any] = re.findall(r"[^,\s]+", text or "")
    return [level.convert(word, param, ctx) for word in words]


def _fields(ctx: click.Context, param: click.Parameter, text: str | None) -> dict[str, Any]:
    try:
        fields = json.loads(text or "{}")
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict):
        raise click.BadParameter("""write a JSON object, such as '{"top_k": 5}'.""")
    return fields


def _check_loadgen(options: dict[str, Any]) -> None:
    if options["scenario"] not in (None, options["loadgen"]):
        raise click.UsageError("--loadgen names the scenario. Remove --scenario.")
    if options["rate"] and options["loadgen"] == "offline":
        raise click.UsageError("LoadGen's offline scenario has no --rate. Use --loadgen server.")
    if options["repeats"] > 1:
        raise click.UsageError("LoadGen runs once. In place of --repeats, give it more --seconds.")


@click.command(
    epilog=examples(
        "load http://127.0.0.1:8000 --input-tokens 512 --output-tokens 128 --concurrency 32",
        "load https://lb01/v1/chat/completions --prompts chats.json --rate 5 --json",
        "load http://127.0.0.1:8000 --loadgen server --rate 20 --limits llama3.1-8b",
    )
)
@click.argument("url")
@click.option("--model", help="The model's id. By default, the first that the server lists.")
@click.option("--input-tokens", type=_COUNT, metavar="N", help="Prompt length.  [default: 128]")
@click.option(
    "--output-tokens",
    type=click.IntRange(0, 10_000_000),
    default=64,
    metavar="N",
    help="Reply length.  [default: 64]",
)
@click.option(
    "--concurrency",
    type=click.IntRange(1, MAX_CONCURRENCY),
    metavar="C",
    help="Requests in flight; with --rate, a cap.  [default: 4, or no cap]",
)
@click.option("--rate", type=AMOUNT, metavar="R", help="Requests a second, as Poisson arrivals.")
@click.option("--requests", type=_COUNT, metavar="N", help="[default: 4 x C, or 30 s of R]")
@click.option(
    "--api",
    type=click.Choice(["completions", "chat", "embeddings", "rerank", "tgi"], case_sensitive=False),
    help="[default: the URL's route, then completions, then chat]",
)
@click.option("--prompts", type=Path, metavar="FILE", help="JSON Lines, ShareGPT or plain text.")
@click.option("--request", callback=_fields, metavar="JSON", help="More fields for each request.")
@click.option(
    "--scenario",
    type=click.Choice(["offline", "server"], case_sensitive=False),
    help="server looks for the highest rate that holds the limits.  [default: offline]",
)
@click.option(
    "--loadgen",
    type=click.Choice(["offline", "server"], case_sensitive=False),
    help="Have MLPerf's LoadGen run this scenario.",
)
@click.option(
    "--limits",
    "preset",
    type=click.Choice(list(PRESETS), case_sensitive=False),
    metavar="NAME",
    help=f"MLPerf's latency limits for one of: {', '.join(PRESETS)}.",
)
@click.option("--ttft-ms", type=AMOUNT, metavar="MS", help="First-token limit.  [default: 2000]")
@click.option("--tpot-ms", type=AMOUNT, metavar="MS", help="Later-token limit.  [default: 200]")
@click.option(
    "--seconds",
    type=AMOUNT,
    metavar="S",
    help="Time at each rate of --scenario server, and of LoadGen's test.",
)
@click.option("--sweep", callback=_levels, metavar="1,8,64", help="Other concurrencies to try.")
@click.option(
    "--repeats", type=click.IntRange(1, 100), default=1, metavar="N", help="How often to measure."
)
@click.option("--warm-up", is_flag=True, help="Warm the server up first.")
@click.option(
    "--key-env", metavar="NAME", help="The API key's variable.  [default: API_KEY, OPENAI_API_KEY]"
)
@click.option(
    "--timeout", type=AMOUNT, default=600, metavar="S", help="Longest silence.  [default: 600]"
)
@click.option(
    "--processes", type=click.IntRange(1, 256), metavar="N", help="[default: as many as needed]"
)
@cost_option
@click.option("--out", type=Path, metavar="DIR", help="The results folder.  [default: results/RUN]")
@click.option("--json", "as_json", is_flag=True, help="Print the summary as JSON.")
def load(**options: Any) -> None:
    """Measure any OpenAI-compatible or TGI server. Exits with 1 if a request failed.

    With --loadgen, it also exits with 1 if the run is not VALID.
    """
    if options["loadgen"]:
        _check_loadgen(options)
    if options["rate"] and (options["sweep"] or options["scenario"] == "server"):
        raise click.UsageError("--rate sets the load, which --sweep and --scenario server vary.")
    # Imported here, so that --help and the playbook commands start at once.
    from inferfleet.cli.load.run import Options, run

    raise SystemExit(run(Options(**options)))
