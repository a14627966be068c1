"""Which of a model's files an engine reads, and whether those are whole."""

import posixpath
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from inferfleet.engines import ENGINES
from inferfleet.errors import SettingError
from inferfleet.fleet import Service
from inferfleet.fleet.versions import parse_version
from inferfleet.plan.software.runtimes import named_version
from inferfleet.plan.software.shapes import Shape, read_shape
from inferfleet.probe.host.models import INDEX_SUFFIX

_TRANSFORMERS, _MISTRAL = r"model([-.].*)?\.safetensors", r"consolidated.*\.safetensors"
# Within one folder, a file of the first kind makes those of the second kind spare.
_TWINS = (
    (_TRANSFORMERS, r"pytorch_model.*\.bin|tf_model.*\.h5|flax_model.*\.msgpack|rust_model\.ot"),
    (_TRANSFORMERS, r"model([-.].*)?\.(bin|pth?|onnx|onnx_data)|.*\.gguf"),
    (f"{_TRANSFORMERS}|{_MISTRAL}", r"consolidated.*\.pth"),
    (r"adapter_model\.safetensors", r"adapter_model\.bin"),
    (r".*\.safetensors", r"training_args\.bin|(optimizer|scheduler)\.(pt|bin)|rng_state.*\.pth"),
)
_INDEX = f"model.safetensors{INDEX_SUFFIX}"
# From this release on, vLLM reads Mistral's format wherever it finds that.
_VLLM_READS_MISTRAL = (0, 12)
# Pages for people, and copies of the model for other programs.
_EXTRAS = re.compile(
    r"(?i)(coreml|metal|onnx|openvino|original|runs)/|.*\.(gif|jpe?g|md|mp4|pdf|png)$"
)
_SNAPSHOT = re.compile(r"(.*/)?snapshots/[^/]+(?=/)")
_NUMBERED = re.compile(r"(.*-)(\d{5})(-of-(\d{5})\.(?:gguf|safetensors))")


@dataclass(frozen=True)
class ModelFolder:
    """As probe/host/models.py describes one. Of a repository, only the first three are known."""

    sizes: Mapping[str, int] = field(default_factory=dict)
    config: str | None = None
    # The shards that each index of weights names.
    indexes: Mapping[str, Sequence[str]] = field(default_factory=dict)
    pointers: Sequence[str] = ()
    broken_links: Sequence[str] = ()
    # For each file behind a link, the paths that lead to it.
    links: Mapping[str, Sequence[str]] = field(default_factory=dict)
    # Its path without links, where the links inside it lead astray from the given one.
    real_path: str | None = None

    def shape(self) -> Shape | None:
        return read_shape(self.config, self.sizes, self.indexes)


def wanted_files(service: Service, names: Collection[str]) -> list[str]:
    """Of a repository. Only known copies go: a head or a projection may come in any format."""
    twins = list(_TWINS)
    # A pin outlasts the runtime, so an engine of unknown release gets both of Mistral's copies.
    if _INDEX in names and _reads_mistral_format(service, if_unknown=False):
        twins.append((_MISTRAL, _TRANSFORMERS))
    elif service.engine not in ("command", "vllm"):
        twins.append((_TRANSFORMERS, _MISTRAL))
    kept = _without(twins, [name for name in names if not name.startswith(".")])
    # What the user's own program reads is not known.
    return kept if service.engine == "command" else [n for n in kept if not _EXTRAS.match(n)]


def check_format(service: Service, selected: Collection[str]) -> None:
    """Raise SettingError where the engine would find no weights that it can read."""
    where, formats = service.model.location, {posixpath.splitext(name)[1] for name in selected}
    snapshots = sorted(match[0] for match in map(_SNAPSHOT.match, selected) if match)
    if service.engine == "command":
        return
    if snapshots and "config.json" not in selected:
        message = f"{where} is a Hugging Face cache. Name a snapshot, such as {where}/"
        raise SettingError(f"{message}{snapshots[0]}.", "model")
    if ".gguf" in formats and not formats & {".safetensors", ".bin", ".pt"}:
        message = f"{where} holds only GGUF files, among which {service.engine} cannot choose. "
        raise SettingError(f"{message}Name one file by its path, or use llamacpp.", "model")
    # TGI would convert them in place, which a store or an image's mount does not allow.
    is_read_only = service.model.where != "host" or service.runtime.image
    has_only_bin = ".bin" in formats and ".safetensors" not in formats
    if service.engine == "tgi" and is_read_only and has_only_bin:
        raise SettingError(f"{where} has no safetensors, which TGI needs. Convert it.", "model")


def check_still_wanted(service: Service, pinned: Collection[str]) -> None:
    """A repository's files stay pinned while the flags that chose among them may change."""
    has = {kind: any(re.fullmatch(kind, n) for n in pinned) for kind in (_TRANSFORMERS, _MISTRAL)}
    was_dropped = _INDEX in pinned and has[_MISTRAL] and not has[_TRANSFORMERS]
    if was_dropped and not _reads_mistral_format(service, if_unknown=True):
        raise SettingError(
            "only the weights in Mistral's format are pinned, and this launch reads the others. "
            "Write the model with another @revision, such as its commit, to pin it again.",
            "model",
        )


def check_whole(service: Service, folder: ModelFolder, selected: Collection[str]) -> None:
    """Raise SettingError for faults in those of the `selected` files that an engine would read."""
    where = service.model.location
    # A broken link is in no selection. Beside a GGUF, it can only be a shard or another model.
    is_gguf = selected and all(name.endswith(".gguf") for name in selected)
    lost = () if is_gguf else folder.broken_links
    read = _read_by_engine(service, {*selected, *lost})
    faults = {
        "is a Git LFS pointer, not the file. Run git lfs pull there": folder.pointers,
        "is a broken link. Download the model again": folder.broken_links,
    }
    for fault, names in faults.items():
        if found := [name for name in names if name in read]:
            raise SettingError(f"in {where}, {_some(found)} {fault}.", "model")
    if missing := list(_missing_shards(folder, read)):
        advice = "Name another revision" if service.model.where == "hub" else "Download it again"
        raise SettingError(f"in {where}, the shard {_some(missing)} is missing. {advice}.", "model")


def link_folders(service: Service, folder: ModelFolder, mounted: str) -> tuple[str, ...]:
    """What a container needs beside `mounted`, for the model's links to lead anywhere."""
    if folder.real_path:
        message = f"in a container, the links in {service.model.location} would lead nowhere. "
        raise SettingError(f"{message}Write its real path, {folder.real_path}.", "model")
    read = _read_by_engine(service, folder.sizes)
    hops = {PurePosixPath(hop) for name in read for hop in folder.links.get(name, ())}
    # The hub's client spreads the files that repositories share over blobs/00 to blobs/ff.
    needed = {
        hop.parent.parent if hop.match("blobs/??/*") else hop
        for hop in hops
        if not hop.is_relative_to(mounted)
    }
    return tuple(sorted(map(str, needed)))


def _reads_mistral_format(service: Service, if_unknown: bool) -> bool:
    version = named_version(service, ENGINES[service.engine])
    load, config = (service.args.get(f"--{what}-format") or "auto" for what in ("load", "config"))
    is_recent = parse_version(version) >= _VLLM_READS_MISTRAL if version else if_unknown
    by_itself = load == "auto" and config != "hf" and is_recent
    return service.engine == "vllm" and (load == "mistral" or by_itself)


def _without(twins: Iterable[tuple[str, str]], names: Collection[str]) -> list[str]:
    # Meta keeps its own format in original/.
    places = {name: posixpath.split(name.removeprefix("original/")) for name in names}
    spare = set()
    for kept, twin in twins:
        folders = {posixpath.dirname(name) for name in names if re.fullmatch(kept, places[name][1])}
        spare |= {n for n, (at, own) in places.items() if at in folders and re.fullmatch(twin, own)}
    return [name for name in names if name not in spare]


def _read_by_engine(service: Service, names: Collection[str]) -> set[str]:
    """A clone may have left the rest as pointers, on purpose."""
    is_mistral = _reads_mistral_format(service, if_unknown=True)
    twins = [*_TWINS, (_MISTRAL, _TRANSFORMERS) if is_mistral else (_TRANSFORMERS, _MISTRAL)]
    return {name for name in _without(twins, names) if not _EXTRAS.match(name)}


def _missing_shards(folder: ModelFolder, read: Collection[str]) -> Iterator[str]:
    indexed: set[str] = set()
    for index, shards in folder.indexes.items():
        above = posixpath.dirname(index)
        named = {posixpath.join(above, shard) for shard in shards}
        # An index may outlive its shards, where the folder has the weights in another form.
        others = (name for name in read if posixpath.dirname(name) == above)
        is_alone = not any(name.endswith((".safetensors", ".bin", ".gguf")) for name in others)
        if index in read and (is_alone or named.intersection(read)):
            yield from sorted(named.difference(folder.sizes))
        indexed.add(posixpath.join(above, posixpath.basename(index).removesuffix(INDEX_SUFFIX)))
    yield from _gaps({name for name in read if _unnumbered(name) not in indexed}, folder.sizes)


def _unnumbered(name: str) -> str:
    return re.sub(r"-\d+-of-\d+(?=\.\w+$)", "", name)


def _gaps(names: Collection[str], present: Collection[str]) -> list[str]:
    """Shards without an index tell their number by their names."""
    sets = {match.group(1, 3, 4) for match in map(_NUMBERED.fullmatch, names) if match}
    gaps = []
    for start, end, count in sorted(sets):
        # Some count from 0, and then the last number may be one less.
        last = int(count) - (f"{start}00000{end}" in present)
        gaps += [f"{start}{number:05}{end}" for number in range(1, last + 1)]
    return [name for name in gaps if name not in present]


def _some(names: Sequence[str]) -> str:
    others = f" (like {len(names) - 1} more)" if names[1:] else ""
    return f"{names[0]}{others}"
