"""Which of a model's files an engine needs, and the name that they get on a host."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from pathlib import PurePosixPath
from typing import Any

from inferfleet.engines import Engine
from inferfleet.errors import SettingError, suggest
from inferfleet.fleet import Service
from inferfleet.fleet.lock import ModelPin
from inferfleet.plan.ids import content_id
from inferfleet.plan.software.model_files import check_format, wanted_files
from inferfleet.plan.software.shapes import Shape
from inferfleet.probe.layout import Layout
from inferfleet.probe.records import Manifest

CONVERTED_FILE = "model.gguf"
CONVERSIONS = ("q8_0", "f16", "f32")
# Raise this when the converter's output changes, so that hosts and caches get the new file.
CONVERTER_VERSION = 1
DESCRIPTION_FILES = (
    "chat_template.jinja",
    "config.json",
    "tokenizer.json",
    "tokenizer_config.json",
)

_SHARD = re.compile(r"-\d{5}-of-\d{5}(?=\.gguf$)")


@dataclass(frozen=True)
class Selection:
    # The source's files that are needed.
    files: tuple[str, ...]
    # The file that the engine is pointed at; "" for the whole folder.
    entry: str = ""
    # The GGUF type to convert them to, when they are not in the engine's format.
    convert: str | None = None


@dataclass(frozen=True)
class Model:
    id: str
    selection: Selection
    # For a hub model: what the fleet file asked for, and the commit that this came to.
    asked: str | None = None
    commit: str | None = None
    # For a model already on the host: the folder that holds it.
    folder: str | None = None
    shape: Shape | None = None
    # For a model already on the host: the paths outside it that its links lead to.
    linked: tuple[str, ...] = ()

    def recorded(self) -> dict[str, Any]:
        """As a release describes it. That is hashed, so no field may be added."""
        whole = asdict(self)
        fields = {name: whole[name] for name in ("id", "selection", "asked", "commit", "folder")}
        return fields | ({"shape": self.shape.recorded()} if self.shape else {})

    @property
    def mounted(self) -> str | None:
        """Its folder on the host or, for a snapshot in the hub's cache, that of its blobs too."""
        if not self.folder:
            return None
        above, snapshots, _ = f"{self.folder}/".partition("/snapshots/")
        return above if snapshots else self.folder

    def location(self, layout: Layout) -> str:
        folder = self.folder or layout.stored("models", self.id)
        return str(PurePosixPath(folder, self.selection.entry))

    @classmethod
    def from_manifest(cls, data: Mapping[str, Any]) -> "Model":
        selection = {**data["selection"], "files": tuple(data["selection"]["files"])}
        shape = data.get("shape") and Shape(**data["shape"])
        return cls(**{**data, "selection": Selection(**selection), "shape": shape})


def model_id(service: Service, selection: Selection, content: Any) -> str:
    """`content` stands for the bytes: a commit, digests, or sizes and times."""
    conversion = selection.convert and [selection.convert, CONVERTER_VERSION]
    name = re.sub(r"[^\w.-]+", "-", service.model.name, flags=re.ASCII).strip(".-")[:60]
    return f"{name or 'model'}-{content_id([content, selection.files, conversion])}"


def hub_request(service: Service, engine: Engine) -> str:
    """While this stays the same, a host keeps the commit that it has."""
    source = service.model
    parts = [source.location, source.revision, engine.model_format, service.quantization]
    return " ".join(filter(None, parts))


def served_model(
    manifests: Iterable[Manifest], asked: str, companion: str | None = None
) -> Model | None:
    """The hub model, or the companion of that name, that one of these releases has for `asked`."""
    for manifest in manifests:
        companions = manifest.get("companions", {})
        model = companions.get(companion, {}) if companion else manifest.get("model", {})
        if model.get("asked") == asked:
            return Model.from_manifest(model)
    return None


def select_files(service: Service, engine: Engine, available: Iterable[str]) -> Selection:
    names = sorted(available)
    if not names:
        raise SettingError(f"{service.model.location} holds no files.", "model")
    if engine.model_format == "gguf":
        return _select_gguf(service, names)
    check_format(service, names)
    return Selection(tuple(wanted_files(service, names) if service.model.where == "hub" else names))


def pinned_model(service: Service, pin: ModelPin) -> Model:
    selection = Selection(tuple(file.name for file in pin.files), pin.entry, pin.convert)
    shape = Shape(**pin.shape) if pin.shape else None
    if not pin.commit:
        digests = [file.sha256 for file in pin.files]
        return Model(model_id(service, selection, digests), selection, shape=shape)
    identity = model_id(service, selection, [service.model.location, pin.commit])
    return Model(identity, selection, pin.asked, pin.commit, shape=shape)


def select_named_file(engine: Engine, name: str, beside: Iterable[str]) -> Selection:
    """A model given as one file, with its other shards if it is a split GGUF."""
    if engine.model_format == "gguf" and name.endswith((".safetensors", ".json", ".bin")):
        raise SettingError(f"{name} is not a GGUF file. Name the model's folder.", "model")
    if not _SHARD.search(name):
        return Selection((name,), entry=name)
    shards = sorted({name, *(other for other in beside if _whole(other) == _whole(name) != other)})
    return Selection(tuple(shards), entry=shards[0])


def model_on_host(
    service: Service, engine: Engine, files: Mapping[str, tuple[int, int]] | None
) -> Model:
    path = PurePosixPath(service.model.location)
    if files is None:
        raise SettingError(
            f"{path} is not on the host. Put it there, or write ./path for one on this machine.",
            "model",
        )
    if "" in files:
        selection, folder = select_named_file(engine, path.name, []), path.parent
        return Model(model_id(service, selection, files[""]), selection, folder=str(folder))
    selection = select_files(service, engine, files)
    if selection.convert:
        raise SettingError(
            f"{path} holds safetensors, which are converted on this machine, not on hosts. "
            "Name a GGUF file, a hub repository or a ./folder here.",
            "model",
        )
    content = [files[name] for name in selection.files]
    return Model(model_id(service, selection, content), selection, folder=str(path))


def _whole(name: str) -> str:
    return _SHARD.sub("", name)


def _select_gguf(service: Service, names: list[str]) -> Selection:
    # An mmproj file is a vision adapter, not a model.
    files = [name for name in names if name.endswith(".gguf") and "mmproj" not in name.lower()]
    if not files:
        return _select_convertible(service, names)
    choices = matches = sorted({_whole(name) for name in files})
    if service.quantization:
        ending = re.compile(rf"(^|[-_./]){re.escape(service.quantization)}(\.gguf)?$")
        matches = [name for name in choices if ending.search(name.lower())]
    if len(matches) != 1:
        raise SettingError(
            "set quantization to the end of just one of these names, without .gguf: "
            + ", ".join(choices),
            "quantization" if service.quantization else "model",
        )
    shards = tuple(name for name in files if _whole(name) == matches[0])
    # Some repositories hold a model both whole and split.
    if service.model.where == "hub" and matches[0] in shards:
        shards = (matches[0],)
    return Selection(shards, entry=shards[0])


def _select_convertible(service: Service, names: list[str]) -> Selection:
    weights = [name for name in names if re.fullmatch(r"model(-\d+-of-\d+)?\.safetensors", name)]
    if not weights or not {"config.json", "tokenizer.json"} <= set(names):
        raise SettingError(
            f"{service.model.location} holds neither a GGUF file nor safetensors with config.json "
            "and tokenizer.json. Name a GGUF build of the model.",
            "model",
        )
    convert = service.quantization or CONVERSIONS[0]
    if convert not in CONVERSIONS:
        message = f"inferfleet cannot convert to {convert}. {suggest(convert, CONVERSIONS)}"
        raise SettingError(message, "quantization")
    description = [name for name in names if name in DESCRIPTION_FILES]
    return Selection((*description, *weights), CONVERTED_FILE, convert)
