"""A host's NVIDIA cards, as nvidia-smi shows them and as engines take them."""

from dataclasses import dataclass


@dataclass
class Card:
    name: str = "NVIDIA H100 80GB HBM3"
    mib: int = 81559
    has_failed: bool = False
    # The profiles of its MIG instances.
    instances: tuple[str, ...] = ()


def nvidia_smi(host, option, *_):
    """In the forms of real captures from drivers 590 to 610. See test_captures.py."""
    if option == "-L":
        return "".join(_listing(index, card) for index, card in enumerate(host.cards))
    fields = option.partition("=")[2].split(",")
    rows = [] if "compute-apps" in option else [_row(host, *one) for one in enumerate(host.cards)]
    lines = [fields, *([str(row.get(field, "[N/A]")) for field in fields] for row in rows)]
    return "".join(", ".join(line) + "\n" for line in lines)


def taken(host, selector):
    """The share of a card that running engines have."""
    engines = (one for one in host.starts if one in host.units.values() and one.is_running)
    return sum(engine.share for engine in engines if selector in engine.cards)


def can_take(host, selector, share):
    has_failed = selector.isdecimal() and host.cards[int(selector)].has_failed
    return not has_failed and round(taken(host, selector) + share, 6) <= 1


def _row(host, index, card):
    return {
        "index": index,
        "name": card.name,
        "driver_version": "580.95.05",
        "memory.total": f"{card.mib} MiB",
        "memory.used": f"{round(card.mib * taken(host, str(index)))} MiB",
        "compute_cap": "9.0",
        "remapped_rows.failure": "Yes" if card.has_failed else "No",
        "mig.mode.current": "Enabled" if card.instances else "Disabled",
    }


def _listing(index, card):
    lines = [f"GPU {index}: {card.name} (UUID: GPU-{index})"]
    for device, profile in enumerate(card.instances):
        lines.append(f"  MIG {profile:11} Device {device:2}: (UUID: MIG-{index}-{device})")
    return "".join(f"{line}\n" for line in lines)
