"""What a vendor's tool says is wrong with a card. Planning and the watchdog go by the same."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from inferfleet.probe.commands import ask
from inferfleet.probe.devices.cards import PATIENCE, table

RESET = "Reset it with nvidia-smi --gpu-reset, or reboot the host."

_ECC = "ecc.errors.uncorrected.volatile.total"
# Asked for apart, as one field that a driver does not know fails the whole query.
_NVIDIA_FIELDS = {
    "health": f"index,{_ECC},mig.mode.current,remapped_rows.pending,remapped_rows.failure",
    # A card that has faulted says so here, on every driver, where other fields read N/A.
    "state": "index,pstate,temperature.gpu",
    "recovery": "index,gpu_recovery_action",
}
NVIDIA_QUERIES = {
    name: ["nvidia-smi", f"--query-gpu={fields}", "--format=csv"]
    for name, fields in _NVIDIA_FIELDS.items()
}
GAUDI_QUERY = ["hl-smi", "-Q", "module_id,temperature.aip", "-f", "csv"]

Row = Mapping[str, str]


class Fault(NamedTuple):
    cause: str
    fix: str
    is_error: bool = True


def nvidia_faults(row: Row) -> Iterator[Fault]:
    card = f"card {row['index']}"
    if any(cell == "[Unknown Error]" for cell in row.values()):
        yield Fault(f"{card} does not answer.", "Reboot the host.")
    if row.get("remapped_rows.failure") == "Yes":
        yield Fault(f"{card} has run out of spare memory rows.", "Replace it.")
    if (action := row.get("gpu_recovery_action", "None")) != "None" and not action.startswith("["):
        yield Fault(f"{card} asks for this: {action}.", RESET)
    elif "[GPU requires reset]" in row.values():
        yield Fault(f"{card} has faulted, and requires a reset.", RESET)
    if (errors := row.get(_ECC, "")).isdecimal() and int(errors):
        yield Fault(f"{card} counts {errors} uncorrected memory errors.", RESET, is_error=False)
    if row.get("remapped_rows.pending") == "Yes":
        yield Fault(f"{card} has a memory row to remap.", RESET, is_error=False)


def gaudi_faults(row: Row) -> Iterator[Fault]:
    if row.get("temperature.aip", "").removesuffix(" C") == "0":
        yield Fault(f"card {row['module_id']} failed to start.", "Reboot the host.")


def rows_by_card(outputs: Iterable[str], key: str) -> dict[int, dict[str, str]]:
    """Joins the tables of several queries."""
    cards: dict[int, dict[str, str]] = {}
    for row in (row for output in outputs for row in table(output, key)):
        cards.setdefault(int(row[key]), {}).update(row)
    return cards


_KINDS: dict[str, tuple[list[list[str]], str, Callable[[Row], Iterator[Fault]]]] = {
    "nvidia": (list(NVIDIA_QUERIES.values()), "index", nvidia_faults),
    "gaudi": ([GAUDI_QUERY], "module_id", gaudi_faults),
}


def examine_cards(kind: str, used: Sequence[int]) -> tuple[dict[int, list[Fault]], str]:
    """Each card's faults, and what the tool has printed. A tool that lists none blames none."""
    if kind not in _KINDS:
        return {}, ""
    queries, key, faults = _KINDS[kind]
    outputs = []
    for query in queries:
        outcome = ask(query, PATIENCE)
        outputs.append(outcome["output"])
        if outcome["status"] is None:
            break
    found = {card: list(faults(row)) for card, row in rows_by_card(outputs, key).items()}
    for card in {*used} - found.keys() if found else ():
        found[card] = [Fault(f"the driver no longer shows card {card}.", "Reboot the host.")]
    return found, "\n".join(outputs)
