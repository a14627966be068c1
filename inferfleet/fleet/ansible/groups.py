"""Takes hosts from inventories before a fleet file is validated, and their logins after."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from inferfleet.errors import Failure, KeyPath, SettingError
from inferfleet.fleet.ansible import logins
from inferfleet.fleet.ansible.addresses import set_addresses
from inferfleet.fleet.ansible.listing import Listing, read_listing
from inferfleet.fleet.parsing.document import Document
from inferfleet.fleet.schema.groups import Group, Inventory
from inferfleet.fleet.schema.hosts import LOCAL, MAX_HOSTS, fold_hosts
from inferfleet.fleet.schema.spec import Fleet


class Inventories:
    """Those that one fleet file names. Each file is read once."""

    def __init__(self, document: Document) -> None:
        self._document, self._folder = document, document.path.absolute().parent
        self._by_file: dict[Path, Listing] = {}
        self._by_group: dict[str, Listing] = {}

    def hosts(self, group: str, inventory: Inventory) -> list[str]:
        path = inventory.file
        with self._blamed(group):
            if path not in self._by_file:
                self._by_file[path] = read_listing(path, self._folder)
            listing = self._by_group[group] = self._by_file[path]
            listed = listing.hosts_of(inventory.group)
            if not 0 < len(listed) <= MAX_HOSTS:
                found = f'group "{inventory.group}" of {path} has {len(listed):,} hosts'
                raise SettingError(f"{found}. Name one with 1 to {MAX_HOSTS:,}.", "group")
            hosts = [logins.name_in_fleet(host, listing.variables_of(host)) for host in listed]
            local = [one for one, host in zip(listed, hosts, strict=True) if host == LOCAL]
            if len(local) > 1:
                message = f"{local[0]} and {local[1]} are both this machine. "
                raise SettingError(f"{message}Name a group with one of them.")
            return hosts

    def give_logins(self, fleet: Fleet) -> list[str]:
        """Returns the warnings."""
        addresses, warnings = {}, []
        for name, listing in self._by_group.items():
            unused = defaultdict(list)
            for group, host in self._hosts_in(fleet, name):
                variables, own = listing.variables_of(host), group.for_host(host).ssh
                with self._blamed(name):
                    addresses[host] = logins.address_of(host, variables)
                    group.add_login(host, logins.login_of(host, variables, own, self._folder))
                for variable in logins.left_out(variables, own):
                    unused[variable].append(host)
            texts = [
                f"the {variable} of {_some(hosts)} is not used. {advice}"
                for (variable, advice), hosts in unused.items()
            ]
            warnings += [
                self._document.message(_keys(name), t) for t in (*listing.warnings, *texts)
            ]
        set_addresses(addresses)
        return warnings

    def _hosts_in(self, fleet: Fleet, name: str) -> Iterator[tuple[Group, str]]:
        """That group's hosts, and those of gateways that only its inventory has."""
        known = self._by_group[name].variables
        for other, group in fleet.groups.items():
            for host in group.hosts:
                is_gateway = other.endswith(":gateway") and host in known
                if (other == name or is_gateway) and host != LOCAL:
                    yield group, host

    @contextmanager
    def _blamed(self, group: str) -> Iterator[None]:
        try:
            yield
        except SettingError as error:
            keys = (*_keys(group), *error.keys)
            # The short form has no keys of its own.
            keys = keys if keys in self._document.lines else _keys(group)
            raise Failure(self._document.message(keys, str(error))) from None


def _keys(group: str) -> KeyPath:
    return ("groups", group, "inventory")


def _some(hosts: list[str]) -> str:
    patterns = [pattern for pattern, _ in fold_hosts(hosts)]
    return ", ".join(patterns[:3]) + (" and others" if patterns[3:] else "")
