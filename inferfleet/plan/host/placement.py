"""Gives each replica on a host cards of its own."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from inferfleet.accelerators import ACCELERATORS, Cards, Hardware
from inferfleet.accelerators.base import listed
from inferfleet.engines import ENGINES
from inferfleet.errors import SettingError, one_of
from inferfleet.fleet import Service

# For each service, the cards of each of its replicas.
Placing = Mapping[str, tuple[Cards, ...]]


def uses_cards(service: Service, kind: str) -> bool:
    return ACCELERATORS[kind].has_cards and kind in ENGINES[service.engine].accelerators


def all_cards(*services: Iterable[Iterable[int]]) -> set[int]:
    """Each argument is one service's cards, replica by replica."""
    return {card for replicas in services for cards in replicas for card in cards}


def place(services: Mapping[str, Service], hardware: Hardware, held: Placing) -> Placing:
    """`held` is what running services have. They keep it, so that none restarts for another.

    Raises SettingError, with keys that begin at a service's name.
    """
    users = {name: s for name, s in services.items() if uses_cards(s, hardware.kind)}
    sizes = _sizes(users, hardware)
    if not hardware.cards:
        enough = sum(sizes[name] * users[name].replicas for name in users)
        hardware = replace(hardware, ids=tuple(range(enough)))
    # Cards that a process other than our services is using.
    busy = set(hardware.busy) - all_cards(*held.values())
    placing: dict[str, tuple[Cards, ...]] = dict.fromkeys(services, ())
    # The largest first, or a small one might split the only group that would take it.
    for name in sorted(users, key=lambda name: -sizes[name]):
        others = {other: cards for other, cards in held.items() if other != name}
        taken = busy | all_cards(*others.values(), *placing.values())
        free = [card for card in hardware.ids if card not in taken]
        chosen = _choose(hardware.kind, free, sizes[name], users[name].replicas, held.get(name, ()))
        if chosen is None:
            message = _shortage(users[name], sizes[name], free, others, busy)
            if busy:
                message += ACCELERATORS[hardware.kind].busy_advice(hardware.model or "")
            raise SettingError(message, name)
        placing[name] = chosen
    return placing


def parallel_choices(service: Service, hardware: Hardware, most: int) -> list[int]:
    """The values of tensor_parallel that the cards allow, with `most` of them for the service."""
    groups = ENGINES[service.engine].card_groups(service)
    allowed = ACCELERATORS[hardware.kind].group_sizes
    sizes = range(1, most // (service.replicas * groups) + 1)
    return [size for size in sizes if not allowed or size * groups in allowed]


def _sizes(services: Mapping[str, Service], hardware: Hardware) -> dict[str, int]:
    """Cards for each replica. Services without tensor_parallel share what the others leave."""
    groups = {name: ENGINES[s.engine].card_groups(s) for name, s in services.items()}
    units = {name: groups[name] * s.replicas for name, s in services.items()}
    stated = sum(units[name] * (s.tensor_parallel or 0) for name, s in services.items())
    sharing = sum(units[name] for name, s in services.items() if not s.tensor_parallel)
    each = max(1, (hardware.cards - stated) // max(1, sharing))
    sizes, left, allowed = {}, hardware.cards, ACCELERATORS[hardware.kind].group_sizes
    for name, service in services.items():
        fitting = parallel_choices(service, hardware, each * units[name])
        parallel = service.tensor_parallel or max(fitting, default=1)
        sizes[name], wanted = parallel * groups[name], parallel * units[name]
        if hardware.cards and wanted > left:
            raise _too_many(name, service, hardware, wanted, left)
        if allowed and sizes[name] not in allowed:
            message = f"a replica can have {one_of(allowed)} of these cards, not {sizes[name]}."
            raise SettingError(message, name, "tensor_parallel")
        left -= wanted
    return sizes


def _too_many(name: str, service: Service, hardware: Hardware, wanted: int, left: int) -> Exception:
    has = f"other services leave {left} of" if left < hardware.cards else "a host has"
    message = f"this service requires {wanted} cards, but {has} {hardware.cards}. "
    if choices := parallel_choices(service, hardware, left):
        message += f"Set tensor_parallel to {one_of(choices)}"
        message += ", or lower replicas." if service.replicas > 1 else "."
        return SettingError(message, name, "tensor_parallel")
    if ENGINES[service.engine].card_groups(service) > left > 0:
        return SettingError(f"{message}Lower the parallel sizes here.", name, "args")
    advice = "Lower replicas." if left else "Give the others fewer."
    return SettingError(message + advice, name, "replicas")


def _choose(
    kind: str, free: Sequence[int], size: int, replicas: int, own: Iterable[Cards]
) -> tuple[Cards, ...] | None:
    chosen = [cards for cards in own if len(cards) == size and set(cards) <= set(free)][:replicas]
    while len(chosen) < replicas:
        cards = ACCELERATORS[kind].choose([c for c in free if c not in all_cards(chosen)], size)
        if cards is None:
            return None
        chosen.append(cards)
    return tuple(chosen)


def _shortage(
    service: Service, size: int, free: Sequence[int], others: Placing, busy: set[int]
) -> str:
    message = f"no room for {service.replicas} x {size} cards, with {listed(free) or 'none'} free."
    for other, cards in others.items():
        message += f' Service "{other}" runs on {listed(sorted(all_cards(cards)))}.'
    if busy:
        message += f" Something else is using {listed(sorted(busy))}."
    if others or busy:
        return f"{message} Stop that first, or lower tensor_parallel or replicas."
    return f"{message} Those of a replica must be an aligned group. Lower tensor_parallel."
