"""An OpenAI-style engine with no model and no socket, and the faults that it can have."""

import asyncio
import json
import re
import shlex
from dataclasses import dataclass, replace
from math import log

from inferfleet.probe.llm.responses import HttpError
from inferfleet.probe.masking import parse_exports
from tests.support.memory.cards import can_take

TOKEN_SECONDS = 0.05
LONG_PROMPT = 20


@dataclass(frozen=True)
class Behaviour:
    """How a release's engines behave. The defaults are a sound engine."""

    # Elsewhere they are sound.
    only_on: str | None = None
    only_at_port: int | None = None

    exits_at_start: int | None = None
    keeps_loading: bool = False
    exits_at_real_request: bool = False
    exits_at_logprobs: bool = False
    # It is healthy, and never generates.
    hangs: bool = False
    slower: float = 1
    answer: str = "Paris"
    # "always", "overlapping" (requests), "long" (prompts) or "after long".
    garbles: str | None = None
    # NaN logits make token 0 the greatest, which in many vocabularies is this.
    garbage: str = "!"
    # It repeats no word.
    prose: bool = False
    embeds: bool = False
    dead_route: str | None = None
    fails_from_request: int | None = None
    ignores_key: bool = False
    # The probability of its first choice. With None it gives no logprobs.
    confidence: float | None = None
    # There it is half as sure.
    odd_on: str | None = None
    # It answers "Rome" to a prompt that ends in one of these.
    forgets: tuple[str, ...] = ()
    # The arguments of the call that it makes, streamed and whole.
    calls_with: tuple[str, str] | None = None
    vector: tuple[float, float] = (1, 2)


class Engine:
    """One start of one replica, from the launch script that the host holds."""

    def __init__(self, host, service, replica):
        script = (service.current / f"launch-{replica}.sh").read_text()
        self.argv = shlex.split(script.rpartition("\nexec ")[2].replace("\\\n", ""))
        self.note, self.port = self._flag("--note"), int(self._flag("--port"))
        secrets = service.secrets_file.read_text() if str(service.secrets_file) in script else ""
        self.key = parse_exports(secrets).get("API_KEY")
        self.env = parse_exports("".join(re.findall(r"(?m)^export .*\n", script)))
        self.cards = [*filter(None, self.env.get("CUDA_VISIBLE_DEVICES", "").split(","))]
        self.share = float(self._flag("--share")) if "--share" in self.argv else 1
        self.secrets = parse_exports(secrets)
        self.host, self.service, self.clock = host, service.name, host.clock
        self.exit_status, self.restarts, self.is_running = None, 0, True
        # The bodies of the probe's requests, and when the latest client's stream will end.
        self.requests, self.streams_until = [], 0.0
        self.log = []
        self._in_flight, self._has_met_long_prompt = 0, False
        self.rank, self.partners = service.manifest().get("rank"), []
        self.pid = len(host.starts) + 1 if self.rank else 1
        self._print("engine starting")
        if not all(can_take(host, card, self.share) for card in self.cards):
            self._print("CUDA out of memory")
            self.crash()
        if self.behaviour.exits_at_start is not None:
            self._print("error: no card has enough free memory")
            self.crash(self.behaviour.exits_at_start)

    @property
    def behaviour(self):
        wanted = self.host.fleet.behaviours[self.note]
        is_here = wanted.only_on in (None, self.host.name)
        own = wanted if is_here and wanted.only_at_port in (None, self.port) else Behaviour()
        if self.rank and not self.partners:
            return replace(own, keeps_loading=True)
        return own if all(one.is_live for one in self.partners) else replace(own, hangs=True)

    @property
    def is_live(self):
        return self.is_running and self in self.host.units.values()

    def rendezvous(self):
        """As vLLM 0.30.0 was seen to: ranks join once, whatever their releases. A head waits with
        its port closed until then, and is healthy but generates nothing once it has lost a rank.
        """
        ranks = [self.host.fleet[host].engine(self.service) for host in self.rank["hosts"]]
        if all(one and one.is_live and not one.partners for one in ranks):
            for one in ranks:
                one.partners = ranks
            self.host.fleet.joined.append({one.note for one in ranks})

    @property
    def is_streaming(self):
        return self.is_running and self.clock.now < self.streams_until

    def stream_for(self, seconds):
        self.streams_until = self.clock.now + seconds

    def crash(self, status=1, comes_back=False):
        self.exit_status, self.is_running = status, comes_back
        self.restarts += comes_back

    def accepts(self, key):
        return self.key in (None, key) or self.behaviour.ignores_key

    async def answer(self, route, body, key, send, patience):
        """Returns the status. `send` takes a piece of the reply, and when it arrived."""
        behaviour = self.behaviour
        if behaviour.keeps_loading:
            await asyncio.sleep(0.001)
            status, reply = 503, {"error": {"message": "loading"}}
        elif not self.accepts(key):
            status, reply = 401, {"error": "Unauthorized"}
        elif route == "/v1/models":
            status, reply = 200, {"data": [{"id": "scripted"}]}
        elif route == behaviour.dead_route:
            status, reply = 500, {"error": {"message": "the template is broken"}}
        elif route == "/v1/embeddings" and behaviour.embeds:
            await asyncio.sleep(0.001)
            status, reply = (
                200,
                {"data": [{"embedding": [*behaviour.vector, len(body["input"]) / 100]}]},
            )
        elif behaviour.exits_at_logprobs and "logprobs" in (body or {}):
            self.crash()
            status, reply = 500, {}
        elif route.endswith("/completions") and not body.get("stream") and "logprobs" in body:
            status, reply = 200, self._with_logprobs(body)
        elif "tools" in (body or {}) and behaviour.calls_with:
            return self._call(body, send)
        elif route.endswith("/completions"):
            return await self._generate(body, send, patience)
        else:
            status, reply = 404, {"detail": "Not Found"}
        send(json.dumps(reply).encode(), self.clock.now)
        return status

    def _with_logprobs(self, body):
        """In the shape that llama.cpp 9222 was seen to give, on both routes."""
        choice, first = (
            {"message": {"content": "a"}, "finish_reason": "length"},
            self.behaviour.confidence,
        )
        if first:
            first /= 2 if self.behaviour.odd_on == self.host.name else 1
            top = [
                {"token": "a", "logprob": log(first)},
                {"token": "b", "logprob": log(0.99 - first)},
            ]
            choice["logprobs"] = {
                "content": [{"token": "a", "top_logprobs": top}] * body["max_tokens"]
            }
        return {"choices": [choice]}

    def _call(self, body, send):
        """As llama.cpp 9222 streams a call: its name once, and then its arguments in pieces."""
        name, (streamed, whole) = body["tools"][0]["function"]["name"], self.behaviour.calls_with
        if not body.get("stream"):
            message = {"tool_calls": [{"function": {"name": name, "arguments": whole}}]}
            choice = {"message": message, "finish_reason": "tool_calls"}
            send(json.dumps({"choices": [choice]}).encode(), self.clock.now)
            return 200
        for function in ({"name": name}, *({"arguments": letter} for letter in streamed)):
            delta = {"tool_calls": [{"index": 0, "function": function}]}
            send(_event(choices=[{"delta": delta}]), self.clock.now)
        send(_event(choices=[{"finish_reason": "tool_calls"}]), self.clock.now)
        return 200

    async def _generate(self, body, send, patience):
        behaviour, began = self.behaviour, self.clock.now
        self.requests.append(body)
        number = len(self.requests)
        if behaviour.hangs:
            await asyncio.sleep(patience)
            raise HttpError(f"nothing arrived for {patience:g} s")
        prompt = body["messages"][0]["content"] if "messages" in body else body["prompt"]
        count = body["max_tokens"] if body.get("ignore_eos") else min(body["max_tokens"], 3)
        pace = TOKEN_SECONDS * behaviour.slower
        self._in_flight += 1
        words = self._words(prompt, count)
        try:
            await asyncio.sleep(count * pace)
        finally:
            self._in_flight -= 1
        for index, word in enumerate(words, 1):
            said = {"delta": {"content": word}} if "messages" in body else {"text": word}
            send(_event(choices=[said]), began + index * pace)
        if behaviour.fails_from_request and number >= behaviour.fails_from_request:
            self._print(f"request {number} has failed on port {self.port}")
            send(_event(error={"message": "the cache is full"}), self.clock.now)
        reason = "length" if count == body["max_tokens"] else "stop"
        usage = {"prompt_tokens": len(prompt.split()), "completion_tokens": count}
        send(_event(choices=[{"finish_reason": reason}], usage=usage), self.clock.now)
        return 200

    def _words(self, prompt, count):
        behaviour, is_long = self.behaviour, len(prompt.split()) >= LONG_PROMPT
        self._has_met_long_prompt |= is_long
        is_garbled = {
            None: False,
            "always": True,
            "overlapping": self._in_flight > 1,
            "long": is_long,
            "after long": self._has_met_long_prompt and not is_long,
        }
        if is_garbled[behaviour.garbles]:
            return [behaviour.garbage] * count
        rest = (f" word{n**3}" if behaviour.prose else " word" for n in range(count - 1))
        return ["Rome" if prompt.endswith(behaviour.forgets) else behaviour.answer, *rest]

    def _flag(self, name):
        return self.argv[self.argv.index(name) + 1]

    def _print(self, line):
        self.log.append(line)


def _event(**data):
    return f"data: {json.dumps(data)}\n\n".encode()
