"""Gives each replica on a host its cards."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from fractions import Fraction
from math import ceil

from inferfleet.accelerators import ACCELERATORS, Cards, Hardware
from inferfleet.accelerators.base import listed, small_cards
from inferfleet.engines import ENGINES
from inferfleet.engines.parallel import stages
from inferfleet.errors import SettingError, counted, one_of
from inferfleet.fleet import Service
from inferfleet.fleet.schema.cards import is_instance
from inferfleet.fleet.schema.values import MAX_REPLICAS

# For each service, the cards of each of its replicas.
Placing = Mapping[str, tuple[Cards, ...]]


def uses_cards(service: Service, kind: str) -> bool:
    return ACCELERATORS[kind].has_cards and kind in ENGINES[service.engine].accelerators


def all_cards(*services: Iterable[Iterable[int]]) -> set[int]:
    """Each argument is one service's cards, replica by replica."""
    return {card for replicas in services for cards in replicas for card in cards}


def shares_of(replicas: Iterable[Iterable[int]], share: float | None) -> dict[int, float]:
    """How much of each card one service takes."""
    counts = Counter(card for cards in replicas for card in cards)
    return {card: count * (share or 1) for card, count in counts.items()}


def place(
    services: Mapping[str, Service],
    hardware: Hardware,
    held: Placing,
    shares: Mapping[str, float] | None = None,
    untouched: Collection[str] = (),
) -> Placing:
    """`held` is what running services have, and `shares` how much of a card each replica has.

    They keep it, so that none restarts for another, unless its own settings give a card up.
    The `untouched` stay as they are. Raises SettingError, with keys that begin at a service's name.
    """
    users = {name: s for name, s in services.items() if uses_cards(s, hardware.kind)}
    host = _Host(users, hardware if hardware.cards else _ample(users, hardware), held, untouched)
    for name, cards in held.items():
        host.taken[name] = shares_of(cards, (shares or {}).get(name))
        if name in users and name not in untouched:
            host.taken[name] = _still_wanted(users[name], cards, host.taken[name])

    # Those with the least choice first.
    bound = [name for name, s in users.items() if s.cards or (s.card_share and not s.fills)]
    for name in sorted(bound, key=lambda name: (users[name].fills, not users[name].cards)):
        host.give(name, _stated_size(name, users[name], hardware))
    rest = {name: s for name, s in users.items() if name not in bound and not s.fills}
    filling = [name for name in users if name not in bound and name not in rest]
    _check_filling(filling, rest)
    sizes = _sizes(rest, hardware, host)
    # The largest first, or a small one might split the only group that would take it.
    for name in sorted(rest, key=lambda name: -sizes[name]):
        host.give(name, sizes[name])
    for name in filling:
        host.give(name, _stated_size(name, users[name], hardware))
    return dict.fromkeys(services, ()) | host.placing


def parallel_choices(service: Service, hardware: Hardware, most: int) -> list[int]:
    """The values of tensor_parallel that the cards allow, with `most` on a host for the service."""
    allowed, unit = ACCELERATORS[hardware.kind].group_sizes, _unit(service, hardware)
    sizes = range(1, most // (service.replicas * unit) + 1)
    even = (size for size in sizes if (size * unit).denominator == 1)
    return [size for size in even if not allowed or size * unit in allowed]


@dataclass
class _Host:
    services: Mapping[str, Service]
    hardware: Hardware
    held: Placing
    untouched: Collection[str]
    # For each service, its share of each card: what it holds now, and what it has been given.
    taken: dict[str, dict[int, float]] = field(default_factory=dict)
    placing: dict[str, tuple[Cards, ...]] = field(default_factory=dict)

    @property
    def busy(self) -> set[int]:
        """Cards that a process other than our services is using."""
        return set(self.hardware.busy) - all_cards(*self.held.values())

    @property
    def small(self) -> set[int]:
        return small_cards(self.hardware.found) - all_cards(*self.held.values())

    def give(self, name: str, size: int) -> None:
        service, chosen = self.services[name], list[Cards]()
        own = [cards for cards in self.held.get(name, ()) if len(cards) == size]
        most = self._most(service)
        for cards in own:
            if len(chosen) < most and set(cards) <= set(self._free(name, size, chosen)):
                chosen.append(cards)
        choose = ACCELERATORS[self.hardware.kind].choose
        while len(chosen) < most and (found := choose(self._free(name, size, chosen), size)):
            chosen.append(tuple(sorted(found)))
        if name in self.untouched and name in self.held:
            chosen = list(self.held[name])
        elif len(chosen) < service.replicas and name not in self.untouched:
            raise self._shortage(name, size)
        self.placing[name], before = tuple(chosen), self.taken.get(name, {})
        now = shares_of(chosen, service.card_share)
        self.taken[name] = before | {card: max(now[card], before.get(card, 0)) for card in now}

    def _most(self, service: Service) -> int:
        is_known = self.hardware.cards or service.cards
        return MAX_REPLICAS if service.fills and is_known else service.replicas

    def _load(self, name: str, card: int) -> float:
        """What the other services take of it."""
        return sum(shares.get(card, 0) for other, shares in self.taken.items() if other != name)

    def _free(self, name: str, size: int, chosen: Iterable[Cards]) -> list[int]:
        """The cards with room for one more replica, the best first."""
        service, small = self.services[name], self.small
        share, own = service.card_share or 1, shares_of(chosen, service.card_share)
        unfit = self.busy | {card for card, _ in self.hardware.failed}
        if service.fills and not service.cards:
            unfit |= small
        loads = {
            card: self._load(name, card) + own.get(card, 0)
            for card in self.hardware.ids
            if card not in unfit
            and (card in service.cards or not service.cards)
            # CUDA gives a process one instance at most.
            and not (size > 1 and is_instance(card))
        }
        in_use = all_cards(*(cards for other, cards in self.held.items() if other != name))
        free = (card for card, load in loads.items() if round(load + share, 6) <= 1)
        # The fullest first, which leaves whole cards for others.
        return sorted(free, key=lambda card: (card in small, -loads[card], card in in_use))

    def _shortage(self, name: str, size: int) -> SettingError:
        service, hardware = self.services[name], self.hardware
        if absent := [card for card in service.cards if card not in hardware.ids]:
            message = (
                f"the host has no card {listed(absent)} to use. It has {listed(hardware.ids)}."
            )
            return SettingError(message, name, "cards")
        free, share = sorted(self._free(name, size, ())), service.card_share
        each = f"{share:g} of {counted(size, 'card')}" if share else counted(size, "card")
        message = f"no room for {service.replicas} x {each}, with {listed(free) or 'none'} free."
        others = {other: shares for other, shares in self.taken.items() if other != name and shares}
        for other, shares in others.items():
            part = f"{min(shares.values()):g} of " if min(shares.values()) < 1 else ""
            verb = "runs on" if other in self.held else "gets"
            message += f' Service "{other}" {verb} {part}{listed(sorted(shares))}.'
        if self.busy:
            message += f" Something else is using {listed(sorted(self.busy))}."
        for cause in dict.fromkeys(cause for _, cause in hardware.failed):
            message += f" {cause[0].upper()}{cause[1:]}"
        message += f" {self._advice(name, size, others)}"
        if self.busy:
            message += ACCELERATORS[hardware.kind].busy_advice(hardware.model or "")
        keys = ["card_share"] if share else ["cards"] if service.cards else []
        return SettingError(message, name, *keys)

    def _advice(self, name: str, size: int, others: Collection[str]) -> str:
        if self.hardware.failed:
            return "Until then, set replicas: fill or a lower tensor_parallel, or drain the host."
        if self.services[name].card_share:
            return "The shares of a card may add up to 1 at most. Lower card_share."
        if self.busy or set(others) & set(self.held):
            return "Stop that first, or lower tensor_parallel or replicas."
        if size > 1 and any(map(is_instance, self.hardware.ids)):
            return "A replica can have only one MIG instance. Set tensor_parallel to 1."
        if ACCELERATORS[self.hardware.kind].group_sizes:
            return "Those of a replica must be an aligned group. Lower tensor_parallel."
        return "Lower tensor_parallel or replicas."


def _ample(services: Mapping[str, Service], hardware: Hardware) -> Hardware:
    """For a host whose cards nothing has counted."""
    named = {card for service in services.values() for card in service.cards}
    sizes = (
        ceil(_unit(s, hardware) * (s.tensor_parallel or 1)) * s.replicas for s in services.values()
    )
    # With room to align each group.
    return replace(hardware, ids=tuple(sorted({*named, *range(len(named) + 2 * sum(sizes))})))


def _still_wanted(
    service: Service, replicas: Iterable[Cards], held: Mapping[int, float]
) -> dict[int, float]:
    """What a service keeps others from. One that fills the host takes only what they leave."""
    if service.fills:
        return {}
    now = shares_of(replicas, service.card_share)
    kept = (card for card in held if card in service.cards or not service.cards)
    return {card: min(held[card], now[card]) for card in kept}


def _check_filling(filling: list[str], rest: Mapping[str, Service]) -> None:
    if len(filling) > 1:
        message = f'"{filling[0]}" fills the host already. Give each its own cards.'
        raise SettingError(message, filling[1], "replicas")
    for name in (name for name, service in rest.items() if filling and not service.tensor_parallel):
        message = f'"{filling[0]}" fills the host, so say how many cards this takes. Add this key.'
        raise SettingError(message, name, "tensor_parallel")


def _unit(service: Service, hardware: Hardware) -> Fraction:
    """A replica's cards on one host, for each step of tensor_parallel."""
    engine = ENGINES[service.engine]
    groups = engine.card_groups(service)
    if engine.has_pipeline:
        groups *= stages(service, groups, hardware.cards)
    return Fraction(groups, service.hosts_per_replica)


def _parallel(service: Service, hardware: Hardware, most: int) -> int:
    """tensor_parallel, or by default the most that fits."""
    least = _unit(service, hardware).denominator
    return service.tensor_parallel or max(parallel_choices(service, hardware, most), default=least)


def _stated_size(name: str, service: Service, hardware: Hardware) -> int:
    """Cards for each replica of a service that has `cards`, `card_share` or `fill`."""
    whole = sum(not is_instance(card) for card in service.cards)
    most = 0 if service.fills or service.card_share else whole
    return _size(name, service, _parallel(service, hardware, most), hardware)


def _sizes(services: Mapping[str, Service], hardware: Hardware, host: _Host) -> dict[str, int]:
    """Cards for each replica. Services without tensor_parallel share what the others leave.

    A failed card counts, so that its failure does not reshape a replica unasked.
    """
    spare = set(hardware.ids) - all_cards(*host.placing.values())
    whole = sum(not is_instance(card) for card in spare - host.small)
    units = {name: _unit(s, hardware) * s.replicas for name, s in services.items()}
    stated = sum(units[name] * (s.tensor_parallel or 0) for name, s in services.items())
    sharing = sum(units[name] for name, s in services.items() if not s.tensor_parallel)
    each = max(1, (whole - stated) // (sharing or 1))
    sizes, left = {}, len(spare)
    for name, service in services.items():
        parallel = _parallel(service, hardware, int(each * units[name]))
        wanted = ceil(parallel * units[name])
        if hardware.cards and wanted > left:
            raise _too_many(name, service, hardware, wanted, left)
        sizes[name] = _size(name, service, parallel, hardware)
        left -= wanted
    return sizes


def _size(name: str, service: Service, parallel: int, hardware: Hardware) -> int:
    hosts, share = service.hosts_per_replica, parallel * _unit(service, hardware)
    if (size := int(share)) != share:
        message = (
            f"{counted(int(share * hosts), 'card')} cannot be spread evenly over {hosts} hosts."
        )
        raise SettingError(f"{message} Change a parallel size.", name, "hosts_per_replica")
    if (allowed := ACCELERATORS[hardware.kind].group_sizes) and size not in allowed:
        message = f"a replica can have {one_of(allowed)} of these cards, not {size}."
        raise SettingError(message, name, "tensor_parallel")
    return size


def _too_many(name: str, service: Service, hardware: Hardware, wanted: int, left: int) -> Exception:
    has = f"other services leave {left} of" if left < hardware.cards else "a host has"
    each = " on each host" if service.spans_hosts else ""
    message = f"this service requires {counted(wanted, 'card')}{each}, but {has} {hardware.cards}. "
    if (size := wanted // service.replicas) > hardware.cards:
        hosts = ceil(size * service.hosts_per_replica / hardware.cards)
        if ENGINES[service.engine].spans_hosts:
            message += f"With hosts_per_replica: {hosts}, a replica spans enough hosts. "
        else:
            message += f"{service.engine} cannot span hosts. "
    if choices := parallel_choices(service, hardware, left):
        message += f"Set tensor_parallel to {one_of(choices)}"
        message += ", or lower replicas." if service.replicas > 1 else "."
        return SettingError(message, name, "tensor_parallel")
    if (service.pipeline_parallel or 0) > left * service.hosts_per_replica > 0:
        return SettingError(f"{message}Lower this.", name, "pipeline_parallel")
    if _unit(service, hardware) > left > 0:
        return SettingError(f"{message}Lower the parallel sizes here.", name, "args")
    advice = "Lower replicas." if left else "Give the others fewer."
    return SettingError(message + advice, name, "replicas")
