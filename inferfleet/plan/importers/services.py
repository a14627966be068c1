"""A server's command as a service: our own keys where there is one, and the rest as it was."""

import posixpath
import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from inferfleet.accelerators import ACCELERATORS
from inferfleet.engines import ENGINES
from inferfleet.errors import Failure
from inferfleet.fleet.schema.service import PER_REPLICA
from inferfleet.fleet.schema.values import hub_source, one_or_many
from inferfleet.plan.importers.commands import Notes, path_from, unknown, unknowns
from inferfleet.plan.importers.flags import (
    HISTORIES,
    fitting_release,
    read_flags,
    readable,
    usual_release,
)
from inferfleet.plan.importers.servers import Server
from inferfleet.probe.host.servers import has_secret, is_secret_flag

KEY_VARIABLE = "LLM_KEY"


class _Spelling(NamedTuple):
    """An engine's flags for our keys, and where it listens unless it is told."""

    model: str = "--model"
    bind: str = "--host"
    name: str = "--served-model-name"
    shards: str = "--tensor-parallel-size"
    stages: str = "--pipeline-parallel-size"
    usual: tuple[str, str] = ("0.0.0.0", "8000")


_SPELLINGS = {
    "llamacpp": _Spelling(name="--alias", usual=("127.0.0.1", "8080")),
    "sglang": _Spelling(
        "--model-path", shards="--tp-size", stages="--pp-size", usual=("127.0.0.1", "30000")
    ),
    "tgi": _Spelling("--model-id", "--hostname", shards="--num-shard", usual=("0.0.0.0", "3000")),
}
# Variables that stand for a flag of ours.
_AS_FLAGS = {
    "llamacpp": {
        f"LLAMA_ARG_{name}": f"--{name.lower()}" for name in ("MODEL", "HOST", "PORT", "ALIAS")
    },
    "tgi": {
        flag[2:].upper().replace("-", "_"): flag
        for flag in ("--model-id", "--port", "--num-shard", "--sharded", "--quantize", "--revision")
    },
}
_TASKS = {
    **dict.fromkeys(
        ("--embedding", "--embeddings", "--is-embedding", "embed", "embedding"), "embed"
    ),
    **dict.fromkeys(("--rerank", "--reranking", "score"), "rerank"),
}
# With hosts_per_replica, inferfleet gives each host its own.
_OF_A_RANK = ("--node-rank", "--master-addr", "--dist-init-addr", "--headless")
_CARD_VARIABLES = [name for kind in ACCELERATORS.values() for name in kind.card_variables]
_SEARCH_PATH = re.compile(r"\w*PATH")


def service_of(server: Server, kind: str, version: str | None, notes: Notes) -> dict[str, Any]:
    """`kind` is the accelerator's, and `version` the engine's if the user or the host has said."""
    return _Translation(server, kind, version, notes).service()


@dataclass
class _Translation:
    """Each step takes what it has used out of `flags` and `env`."""

    server: Server
    kind: str
    version: str | None
    notes: Notes
    flags: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.engine, self.command = self.server.engine, self.server.command
        self.container, self.env = self.server.container, dict(self.command.env)
        self.spelling = _SPELLINGS.get(self.engine, _Spelling())
        words = self.command.argv[self.server.program :]
        self.flags, self.others = read_flags(self.engine, words)
        for name, flag in _AS_FLAGS.get(self.engine, {}).items():
            if name in self.env:
                self.flags.setdefault(flag, self.env.pop(name))

    def note(self, text: str) -> None:
        self.notes.add(self.command.place, text)

    def service(self) -> dict[str, Any]:
        if self.engine == "command":
            return self._own_command()
        keys = {**self._model(), **self._task(), **self._address(), **self._key(), **self._cards()}
        if self.others:
            names = unknowns("".join(self.others))
            fix = f"Add --set {names[0]}=VALUE." if any(names) else "Correct the command."
            raise Failure(f"{self.command.place}: a word here belongs to no flag. {fix}")
        self._locate_files()
        runtime, release = self._runtime(keys["model"]), self._release()
        runtime |= release.pop("runtime")
        args = {re.sub("^--", "", flag): readable(value) for flag, value in self.flags.items()}
        keys |= {"wrapper": list(self.server.wrapper), "defaults": False, **release}
        whole = {
            "engine": self.engine,
            "runtime": runtime,
            **keys,
            "args": args,
            "env": self._env(),
        }
        return {key: value for key, value in whole.items() if value not in (None, [], {})}

    def _model(self) -> dict[str, Any]:
        flags, keys = self.flags, dict[str, Any]()
        sources = [
            flags.pop(flag)
            for flag in (self.spelling.model, "-hf", "-hfr", "--hf-repo")
            if flag in flags
        ]
        typed = self.others.pop(0) if self.others and not sources else next(iter(sources), None)
        if not (typed and isinstance(typed, str)):
            advice = "Add one to the command. If a variable names it, add --set."
            raise Failure(f"{self.command.place}: this names no model. {advice}")
        if self.engine == "llamacpp" and hub_source((parts := typed.partition(":"))[0]):
            typed, keys["quantization"] = parts[0], parts[2] or None
        if hub_source(typed) and not typed.endswith(".gguf"):
            revision = flags.pop("--revision", None)
            model = f"{typed}@{revision}" if revision else typed
        else:
            model = self._on_host(typed)
        name = flags.pop(self.spelling.name, None)
        if isinstance(name, list):
            flags[self.spelling.name], name = name, None
        elif not (name or model.startswith(typed) or self.engine in ("llamacpp", "tgi")):
            # Clients know the model by the path as it was typed.
            name = typed
        if "--quantize" in flags:
            keys["quantization"] = flags.pop("--quantize")
        return {"model": model, "served_name": name, **keys}

    def _on_host(self, path: str) -> str:
        path = path_from(self.command.folder, path)
        return self.container.on_host(path) if self.container else path

    def _task(self) -> dict[str, Any]:
        said = [flag for flag in _TASKS if self.flags.pop(flag, False)]
        task = self.flags.pop("--task", "generate")
        if task not in (*_TASKS, "generate", "auto"):
            self.note(
                f"task {task} is not carried over. inferfleet has generate, embed and rerank."
            )
        if self.flags.get("--runner") == "pooling":
            self.note("a pooling model is taken to embed. If it reranks, write task: rerank.")
            said.append("embed")
        if self.flags.get("--runner") == "pooling" or self.engine == "fastdeploy":
            self.flags.pop("--runner", None)
        return {"task": max((_TASKS[one] for one in (*said, task) if one in _TASKS), default=None)}

    def _address(self) -> dict[str, Any]:
        bind, port = self.spelling.usual
        # TGI's image sets PORT.
        port = "80" if self.container and self.engine == "tgi" else port
        bind, port = self.flags.pop(self.spelling.bind, bind), self.flags.pop("--port", port)
        if self.container and not self.container.shares_network:
            if str(port) not in self.container.ports:
                self.note("the container does not publish its port, so it listens on loopback.")
            bind, port = self.container.ports.get(str(port), ("127.0.0.1", port))
        return {
            "port": readable(port),
            "bind": None if bind in ("127.0.0.1", "localhost") else bind,
        }

    def _key(self) -> dict[str, Any]:
        own = ENGINES[self.engine].key_variable
        found = [self.flags.pop(flag, None) for flag in ("--api-key", "--api-key-file")]
        found.append(self.env.pop(own, None))
        if True in found:
            raise Failure(f"{self.command.place}: --api-key has no value. Write --api-key=KEY.")
        if "" in found:
            self.note("its key is empty, so anyone may use it. To change that, set api_key.")
        if token := self.flags.pop("--hf-token", None) or self.flags.pop("-hft", None):
            self.env["HF_TOKEN"] = str(token)
        for flag, value in list(self.flags.items()):
            if is_secret_flag(flag) or has_secret("", str(value)):
                del self.flags[flag]
                self.note(f"{flag} holds a secret, and is left out. Pass it under env.")
        if not (key := next(filter(None, found), None)):
            return {}
        return {"api_key": self._secret(KEY_VARIABLE, str(key))}

    def _secret(self, name: str, value: str) -> dict[str, str]:
        """It keeps the name under which the script itself was given it."""
        source = next(
            (one for one in unknowns(value) if one.isupper() and value == unknown(one)), name
        )
        self.note(f"a secret is not copied. Set {source} where you run inferfleet.")
        return {"env": source}

    def _cards(self) -> dict[str, Any]:
        flags, keys = self.flags, dict[str, Any]()
        shards, is_sharded = flags.pop(self.spelling.shards, None), flags.pop("--sharded", None)
        hosts = flags.pop("--nnodes", None) or len(str(flags.pop("--ips", "")).split(","))
        if self.engine == "fastdeploy" and flags.get("--data-parallel-size") == "1":
            del flags["--data-parallel-size"]
        for flag in _OF_A_RANK if str(hosts) != "1" else ():
            flags.pop(flag, None)
        keys["hosts_per_replica"] = None if str(hosts) == "1" else readable(hosts)
        if self.engine in ("sglang", "vllm"):
            keys["pipeline_parallel"] = readable(flags.pop(self.spelling.stages, None))
        if self.kind == "cpu":
            return {"tensor_parallel": readable(shards), **keys}
        named = [self.env.pop(name) for name in _CARD_VARIABLES if name in self.env]
        cards = next(iter(named), "")
        if self.container:
            given = self.container.cards or self.env.pop("NVIDIA_VISIBLE_DEVICES", "")
            cards = _among(given.replace("all", ""), cards)
        if re.fullmatch(r"\d+(, *\d+)*,?", cards):
            keys["cards"] = list(map(int, re.findall(r"\d+", cards)))
        elif unknowns(cards):
            keys["cards"] = cards
        elif cards not in ("", "all"):
            self.note("its cards are not given by number. To choose them, set cards.")
        # TGI takes every card that it sees, and the others take one.
        takes_all = self.engine == "tgi" and is_sharded not in (False, "false")
        if takes_all and not shards and (self.container or is_sharded or cards):
            return keys
        if "--config" in flags:
            self.note("the config file is not read. Copy its port and its parallel sizes here.")
        return {"tensor_parallel": readable(shards or "1"), **keys}

    def _locate_files(self) -> None:
        """A relative path in a fleet file would start on the controller."""
        kinds = ENGINES[self.engine].path_flags
        for flag in {name for kind in kinds for name in kind.names} & set(self.flags):
            value = self.flags[flag]
            located = [self._located(flag, one) for one in one_or_many(value)]
            self.flags[flag] = located if isinstance(value, list) else located[0]

    def _located(self, flag: str, value: Any) -> Any:
        found = re.fullmatch(r"([\w.-]+=)?([./]\S*|[^\s=]*\.[a-z]+\d?)", str(value))
        is_needed = found and (flag == "--config" or found[2].startswith((".", "/")))
        if found and (is_needed or not unknowns(self.command.folder)):
            return (found[1] or "") + self._on_host(found[2])
        return value

    def _runtime(self, model: str) -> dict[str, Any]:
        if self.container and self.engine != "llamacpp":
            return self._image(model)
        if self.container:
            self.note("the image is left out. inferfleet installs a CPU build of llama.cpp.")
            return {}
        program, search = self.command.argv[0], self.env.get("PATH", "").partition(":")[0]
        folder = posixpath.dirname(program) and path_from(
            self.command.folder, posixpath.dirname(program)
        )
        folder = folder or (f"{self.server.runtime}/bin" if self.server.runtime else search)
        if folder.endswith("/bin") and folder not in ("/bin", "/usr/bin"):
            if search == folder and self.env["PATH"] == f"{folder}:{unknown('PATH')}":
                del self.env["PATH"]
            return {"path": folder.removesuffix("/bin")}
        if self.engine == "llamacpp":
            self.note("inferfleet installs a CPU build of llama.cpp. For yours, set runtime.path.")
        else:
            self.note(f"{self.engine} must be on the hosts' PATH. To install it, set runtime.")
        return {}

    def _image(self, model: str) -> dict[str, Any]:
        assert self.container
        mentions, volumes = str([self.flags, self.env]), []
        for one in self.container.volumes:
            is_cache = "huggingface" in one.target or (self.engine, one.target) == ("tgi", "/data")
            has_model = model.startswith(one.source) and one.target not in mentions
            if is_cache and not model.startswith("/") and one.target not in mentions:
                self.note(f"the volume at {one.target} is left out: inferfleet delivers the model.")
            elif not has_model:
                volumes.append(str(one).removesuffix(":rw"))
        is_root = any(":/root" in volume for volume in volumes)
        return {"image": self.container.image} | {
            key: value for key, value in (("volumes", volumes), ("root", is_root)) if value
        }

    def _release(self) -> dict[str, Any]:
        if self.engine not in HISTORIES:
            return {"runtime": {"version": self.version} if self.version else {}}
        usual = self.version or usual_release(self.engine, self.kind)
        release, lacking = fitting_release(self.engine, usual, self.flags)
        tag = self.container and re.search(r":(\S*-)?v?\d+\.\d+\.\d+", self.container.image)
        version = self.version
        if not (version or tag) and (release != usual or self.container):
            version = release
            said = f"the version is not given, so {release} is named, which has these flags."
            self.note(f"{said} If yours is another, add --engine-version.")
        if lacking:
            self.note(
                f"{self.engine} does not have {', '.join(lacking)}. It is passed on as it is."
            )
        runtime = {"version": version} if version else {}
        return {"runtime": runtime, "allow_unknown_flags": bool(lacking) or None}

    def _env(self) -> dict[str, Any]:
        env: dict[str, Any] = {}
        for name, value in self.env.items():
            if has_secret(name, value):
                env[name] = self._secret(name, value)
            elif name == "PATH" or (_SEARCH_PATH.fullmatch(name) and name in unknowns(value)):
                self.note(f"{name} adds to the host's own value, and is not carried over.")
            else:
                env[name] = value if value.startswith("{") else readable(value)
            if PER_REPLICA.search(value):
                self.note(f"inferfleet will fill in the braces in {name}.")
        return env

    def _own_command(self) -> dict[str, Any]:
        flags = {flag: " ".join(map(str, one_or_many(value))) for flag, value in self.flags.items()}
        named = next(filter(flags.get, ("--model", "--model-path", "--model-id")), None)
        if not named or any(is_secret_flag(f) or has_secret("", v) for f, v in flags.items()):
            cause = "this is no engine that inferfleet knows, and it has a key or no --model."
            raise Failure(f"{self.command.place}: {cause} Write a service with engine: command.")
        ours = {named: "{model}", "--port": "{port}", "--host": "{bind}"}
        words = [
            part
            for word in self.command.argv
            for part in (word.split("=", 1) if word.partition("=")[0] in ours else [word])
        ]
        command = [
            ours.get(before, word) for before, word in zip(["", *words], words, strict=False)
        ]
        model = flags[named] if hub_source(flags[named]) else self._on_host(flags[named])
        self.note(
            f"{words[0]} is no engine that inferfleet knows. It starts in a folder of its own."
        )
        self.flags = {"--host": flags.get("--host", "127.0.0.1"), "--port": flags["--port"]}
        runtime = self._image(model) if self.container else {"path": self.server.runtime}
        whole: dict[str, Any] = {
            "engine": "command",
            "runtime": {k: v for k, v in runtime.items() if v},
        }
        whole |= {"model": model, **self._address(), **self._key(), **self._cards()}
        whole |= {"wrapper": list(self.server.wrapper), "command": command, "env": self._env()}
        return {key: value for key, value in whole.items() if value not in (None, [], {})}


def _among(given: str, visible: str) -> str:
    """In a container, the cards that it was given are numbered from 0."""
    cards = dict(enumerate(given.split(",")))
    if not (given and re.fullmatch(r"\d+(,\d+)*", visible)):
        return visible or given
    return ",".join(cards.get(int(number), "none") for number in visible.split(","))
