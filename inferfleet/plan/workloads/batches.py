"""A batch is a release like any other, of a service NAME.batch that runs once and exits."""

import json
import random
from dataclasses import dataclass, fields, replace
from itertools import combinations

from inferfleet.accelerators import Cards
from inferfleet.engines import Launch, Offline
from inferfleet.engines.settings import plain_env
from inferfleet.errors import SettingError
from inferfleet.fleet import Batch, Service
from inferfleet.fleet.inputs.prompts import Prompt, read_prompts
from inferfleet.plan.host.placement import all_cards, place, uses_cards
from inferfleet.plan.host.survey import Survey
from inferfleet.plan.ids import content_id
from inferfleet.plan.release.spec import File, ReleaseSpec, text_file
from inferfleet.probe.layout import BATCH_SUFFIX, Layout
from inferfleet.probe.loadgen.prompts import TOKENS, synthetic_prompt
from inferfleet.probe.records import Manifest
from inferfleet.resources import PACKAGE

# Moves a batch's internal ports away from those of its service, which may go on serving.
PORT_SHIFT = 1900
MAX_SYNTHETIC_TOKENS = 50_000_000

# What one changes to get a batch that ran out of memory to its end.
_CAPACITY_FLAGS = (
    *("--gpu-memory-utilization", "--kv-cache-memory-bytes", "--max-num-batched-tokens"),
    *("--max-num-seqs", "--num-gpu-blocks-override", "--max-model-len"),
    *("--mem-fraction-static", "--max-total-tokens", "--max-running-requests"),
    *("--chunked-prefill-size", "--max-prefill-tokens", "--context-length"),
)


def prompts_of(service: Service, batch: Batch) -> list[Prompt]:
    if batch.input:
        return read_prompts(batch.input)
    tokens, count = service.workload.input_tokens, batch.prompts or 0
    if tokens * count > MAX_SYNTHETIC_TOKENS:
        message = f"that is more than {MAX_SYNTHETIC_TOKENS:,} tokens in all. Lower it."
        raise SettingError(message, "batch", "prompts")
    # Seeded, so that a rerun has the same prompts and can tell which are missing.
    return [Prompt(n, synthetic_prompt(tokens, random.Random(n))) for n in range(1, count + 1)]


def set_apart(service: Service) -> Service:
    """On other ports and behind no gateway, to run once beside the service or in its place."""
    changes = {
        "port": service.port + (PORT_SHIFT if service.port < 60000 else -PORT_SHIFT),
        "gateway": None,
        "rollout": service.rollout.model_copy(update={"replaces": None, "restores": None}),
        "args": {k: v for k, v in service.args.items() if not k.endswith("-port")},
    }
    return service.model_copy(update=changes)


@dataclass(frozen=True, kw_only=True)
class BatchSpec(ReleaseSpec):
    batch: Batch
    offline: Offline

    @classmethod
    def of(cls, serving: ReleaseSpec) -> "BatchSpec":
        service, offline = serving.service, serving.engine.offline
        if not (service.batch and offline):
            raise SettingError("this service cannot run a batch.", "batch")
        groups = serving.engine.card_groups(service) * (service.pipeline_parallel or 1)
        changes = {
            "api_key": None,
            "tensor_parallel": len(serving.cards[0]) // groups if serving.cards else None,
        }
        parts = {field.name: getattr(serving, field.name) for field in fields(serving)}
        parts |= {
            "name": serving.name + BATCH_SUFFIX,
            "service": set_apart(service).model_copy(update=changes),
        }
        return cls(**parts, batch=service.batch, offline=offline)

    @property
    def recipe(self) -> str:
        """Names all that shapes an output. One made to another recipe is made again."""
        service = self.service
        facts = [
            *(service.engine, self.environment.identity(), self.model.id, service.quantization),
            *(service.task, self.batch.chat, service.workload.output_tokens, service.request),
            {flag: value for flag, value in service.args.items() if flag not in _CAPACITY_FLAGS},
            plain_env({}, service),
            {name: file.digest for name, file in self.attachments.items()},
        ]
        facts += [one.id for one in self.companions.values() if not one.folder]
        facts += map(str, service.runtime.volumes)
        # Synthetic prompts are run for their figures, which any setting may move.
        settings = service.model_dump(mode="json", include={"args", "workload", "replicas"})
        del settings["workload"]["limits"]
        settings |= service.model_dump(include={"wrapper"}, exclude_defaults=True)
        return content_id([facts, self.batch.prompts and [settings, service.tensor_parallel]])

    def _engine_launches(self, layout: Layout) -> list[Launch]:
        script = layout.service(self.name).current / "runner/passes.py"
        program = (self.offline.python, str(script), "--model", self.model.location(layout))
        servers = super()._engine_launches(layout)
        return [replace(one, argv=(*program, *_flags(one))) for one in servers]

    def manifest(self) -> Manifest:
        return super().manifest() | {"batch": True}

    def _files(self, layout: Layout) -> dict[str, File]:
        service, workload = self.service, self.service.workload
        settings = {
            "runner": self.offline.runner.removesuffix(".py"),
            "recipe": self.recipe,
            "task": service.task,
            "chat": self.batch.chat,
            "request": service.request,
            "max_tokens": workload.output_tokens,
            "fixed_length": self.batch.input is None,
            "save_every": self.batch.save_every,
            "warm_up": {
                "tokens": workload.input_tokens,
                "prompts": workload.concurrency,
                "words": TOKENS,
            },
        }
        texts = {"settings.json": json.dumps(settings)}
        for name in ("passes.py", self.offline.runner):
            texts[name] = (PACKAGE / "runners" / name).read_text()
        runner = {f"runner/{name}": text_file(text) for name, text in texts.items()}
        return super()._files(layout) | runner


def _flags(launch: Launch) -> tuple[str, ...]:
    """Those of the server's command line, less the model's."""
    first = next(index for index, word in enumerate(launch.argv) if word.startswith("--"))
    return launch.argv[first + 2 :] if launch.argv[first] == "--model" else launch.argv[first:]


def find_room(spec: BatchSpec, host: Survey) -> tuple[BatchSpec, list[str]]:
    """The batch on cards of this host, and the services that must pause for it."""
    name, seen = spec.name, host.service(spec.name)
    if seen.current and not seen.is_batch:
        raise SettingError(f'it needs the name "{name}", which a service has. Rename one.', "batch")
    own = name.removesuffix(BATCH_SUFFIX)
    if uses_cards(spec.service, spec.hardware.kind):
        spec = replace(spec, cards=_cards(spec, host))
        taken, held = all_cards(spec.cards), host.held_cards
        pausing = [other for other in held if other != name and taken & all_cards(held[other])]
    else:
        pausing = [] if host.service(own).stopped else [own]
    if pausing and not spec.batch.stop_service:
        raise SettingError(
            f'service "{pausing[0]}" is running on what the batch needs. Set stop_service: true '
            "to stop it for the batch and then restart it, or use other hosts.",
            "batch",
        )
    return spec, pausing


def _cards(spec: BatchSpec, host: Survey) -> tuple[Cards, ...]:
    """Those that stop the fewest services, and its own rather than another."""
    name, held = spec.name, host.held_cards
    servers = [other for other in held if not host.service(other).is_batch]
    choices = [group for size in range(len(servers) + 1) for group in combinations(servers, size)]
    choices.sort(key=lambda group: sum(other + BATCH_SUFFIX != name for other in group))
    for leaving in choices:
        freed = all_cards(*(held[other] for other in leaving))
        hardware = replace(spec.hardware, busy=tuple(set(spec.hardware.busy) - freed))
        staying = {other: cards for other, cards in held.items() if other not in leaving}
        try:
            return place({name: spec.service}, hardware, staying)[name]
        except SettingError as error:
            reason = str(error)
    raise SettingError(reason, "batch")
