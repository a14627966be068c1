"""Whether a launch suits its model, its cards and their driver. What is unknown is not checked."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial

from inferfleet.accelerators import Hardware
from inferfleet.engines import ENGINES, Needs
from inferfleet.errors import SettingError, SettingWarning, one_of
from inferfleet.fleet import Fleet, Service
from inferfleet.fleet.schema.service import MAX_RANKS
from inferfleet.fleet.versions import agree, parse_version
from inferfleet.plan.host.placement import parallel_choices, uses_cards
from inferfleet.plan.software.model_files import check_still_wanted
from inferfleet.plan.software.models import Model
from inferfleet.plan.software.shapes import Shape

GIB = 1 << 30
# Activations, graphs and the runtime's own buffers.
WORKING_BYTES = 2 * GIB


class Indivisible(SettingError):
    """The one refusal that rests on no estimate."""


def needs_shape(fleet: Fleet, name: str) -> bool:
    """Whether the service is fitted in any of its groups."""
    service = fleet.services[name]
    return any(is_fitted(service, fleet.groups[one].accelerator.kind) for one in service.groups)


def is_fitted(service: Service, kind: str) -> bool:
    """Whether the model's shape is of any use for this service."""
    return uses_cards(service, kind) or bool(ENGINES[service.engine].version_query)


def check_fit(
    service: Service, needs: Needs, hardware: Hardware, model: Model
) -> list[SettingWarning]:
    """Raise SettingError for what cannot work, and return warnings for what might not."""
    checks: list[Callable[[], Iterable[SettingWarning] | None]] = [
        partial(_check_driver, service, needs, hardware),
        partial(_check_model_files, service, needs, model),
        partial(_check_context, service, needs, model.shape),
    ]
    if model.shape:
        fit = _Fit(service, needs, hardware, model.shape)
        checks += [fit.check_heads, fit.check_memory]
    warnings: list[SettingWarning] = []
    for check in checks:
        try:
            warnings += check() or ()
        except SettingError as error:
            if not service.allow_unfit:
                raise
            warnings.append((error.keys, str(error)))
    return warnings


def _check_driver(service: Service, needs: Needs, hardware: Hardware) -> Iterator[SettingWarning]:
    driver, keys = hardware.driver, ("runtime", "version")
    if not driver:
        return
    floor, made_for = needs.driver_floor, needs.drivers
    this = f"this {service.engine}"
    if floor and parse_version(driver) < parse_version(floor):
        advice = "Upgrade the driver, or use an older engine."
        raise SettingError(f"{this} needs driver {floor} or newer, not {driver}. {advice}", *keys)
    # On NVIDIA a newer driver will do. On Gaudi only the same release is known to.
    is_newer = made_for and parse_version(driver) >= parse_version(made_for[0])
    if is_newer and hardware.kind == "nvidia":
        return
    if made_for and not any(agree(driver, wanted) for wanted in made_for):
        yield keys, f"{this} was made for driver {one_of(made_for)}, and may fail on {driver}."


def _check_model_files(service: Service, needs: Needs, model: Model) -> Iterator[SettingWarning]:
    if model.commit:
        check_still_wanted(service, model.selection.files)
    if model.shape and (others := model.shape.other_repositories):
        cause = f"the engine downloads {' and '.join(others)} for it, which nothing pins."
        yield ("model",), f"{cause} On hosts without internet, name a folder that has it all."
    if needs.model_folder and model.selection.files:
        folder, flag = needs.model_folder
        is_inside = not folder.startswith("..")
        if is_inside and not any(name.startswith(f"{folder}/") for name in model.selection.files):
            message = f"the model has no folder {folder}. Name the draft's weights under model."
            raise SettingError(message, "args", flag)


def _check_context(service: Service, needs: Needs, shape: Shape | None) -> None:
    limit = None if needs.stretches_context or not shape else shape.context
    workload, flag = service.workload, needs.context_flag.lstrip("-")
    length = workload.input_tokens + (workload.output_tokens if service.task == "generate" else 0)
    if limit and length > limit:
        message = f"a request has {length} tokens, but the model takes {limit}. Shorten it."
        raise SettingError(message, "workload")
    if limit and needs.context and needs.context > limit:
        message = f"{needs.context} tokens is more than the model takes. Set {flag} to {limit}."
        raise SettingError(message, "args", needs.context_flag)
    if needs.context and length + needs.spare_tokens > needs.context:
        message = f"a request has {length} tokens, but {flag} is {needs.context}. Shorten it, "
        message += f"or set {flag} to {length + needs.spare_tokens} or more."
        raise SettingError(message, "workload")


@dataclass(frozen=True)
class _Fit:
    service: Service
    needs: Needs
    hardware: Hardware
    shape: Shape

    def check_heads(self) -> None:
        if not self._splits(self.needs.shards):
            whence = "" if self.service.tensor_parallel else ", which it gets by default"
            raise Indivisible(
                f"the model's {self.shape.heads} heads and {self.shape.kv_heads} KV heads cannot "
                f"be split over {self.needs.shards} cards{whence}. "
                f"Set tensor_parallel to {one_of(self._choices() or [1])}.",
                "tensor_parallel",
            )

    def check_memory(self) -> Iterator[SettingWarning]:
        needs, shards = self.needs, self.needs.shards
        if not (self.hardware.memory and self.shape.loaded_weights and needs.memory_share):
            return
        # Replicas without cards share the host's memory.
        sharers = 1 if self.hardware.kind != "cpu" else self.service.replicas
        memory = self.hardware.memory * needs.memory_share / sharers
        left = memory - self._weights(shards)
        if left < 0:
            raise self._too_heavy(memory)
        per_token = self.shape.kv_numbers(shards) * needs.kv_bytes // needs.stages
        if per_token and self.hardware.kind != "cpu":
            yield from self._check_cache(left, per_token)

    def _check_cache(self, left: float, per_token: int) -> Iterator[SettingWarning]:
        needs, workload = self.needs, self.service.workload
        room = max(0, int((left - WORKING_BYTES) / per_token))
        length = workload.input_tokens + workload.output_tokens
        has = f"a card has room for about {room:,} beside the weights"
        fewer = f"Set concurrency to {room // length} or less" if room > length else "Shorten it"
        longest = needs.context or (self.shape.context if needs.holds_whole_context else None)
        if needs.kv_tokens and needs.kv_tokens > room:
            message = f"its KV cache takes {needs.kv_tokens:,} tokens at start, but {has}. "
            message += f"{fewer}, or use more cards."
            if needs.kv_tokens * per_token > left and not self.shape.is_windowed:
                raise SettingError(message, "workload")
            yield ("workload",), message
        elif longest and longest > room:
            message = f"the longest request has {longest:,} tokens, but {has}. Set this lower."
            yield ("args", needs.context_flag), message
        elif length * workload.concurrency > room:
            message = f"it holds {length * workload.concurrency:,} tokens at once, but {has}, "
            yield ("workload",), f"{message}so requests will wait. {fewer}."

    def _too_heavy(self, memory: float) -> SettingError:
        where = "each card" if self.hardware.kind != "cpu" else "the host for each replica"
        message = f"the weights take {self._weights(self.needs.shards) / GIB:.1f} GiB on {where}, "
        message += f"which offers {memory / GIB:.1f} GiB. "
        if choices := [size for size in self._choices() if self._weights(size) < memory]:
            return SettingError(f"{message}Set it to {one_of(choices)}.", "tensor_parallel")
        if hosts := self._enough_hosts(memory):
            advice = f"Set hosts_per_replica to {hosts}, or use quantization or a smaller model."
            return SettingError(message + advice, "model")
        fewer = "Lower replicas, or use" if self.service.replicas > 1 else "Use"
        return SettingError(f"{message}{fewer} quantization or a smaller model.", "model")

    def _enough_hosts(self, memory: float) -> int | None:
        """With all of each host's cards."""
        service, cards = self.service, self.hardware.cards
        if not (cards and ENGINES[service.engine].spans_hosts):
            return None
        total = self._weights(1) * self.needs.stages
        hosts = math.ceil(total / (cards * max(1, memory - WORKING_BYTES)))
        return hosts if service.hosts_per_replica < hosts <= MAX_RANKS else None

    def _weights(self, shards: int) -> float:
        bits = 16 if self.shape.is_quantized else self.needs.weight_bits or 16
        kept = (self.shape.loaded_weights or 0) * (1 - self.needs.offloaded_share)
        return max(0, kept * bits / 16 / shards / self.needs.stages - self.needs.offloaded_bytes)

    def _choices(self) -> list[int]:
        most = self.hardware.cards or self.needs.shards * self.service.replicas
        return list(filter(self._splits, parallel_choices(self.service, self.hardware, most)))

    def _splits(self, shards: int) -> bool:
        heads, kv_heads = self.shape.heads, self.shape.kv_heads
        copied = (self.needs.copies_kv_heads or kv_heads == 1) and shards % kv_heads == 0
        return heads % shards == 0 and (kv_heads % shards == 0 or copied)
