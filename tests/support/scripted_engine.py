"""An OpenAI-style server with no model, whose timing and faults are set by flags.

It appends a line to starts.log when it starts, and to requests.log for each generation. A request
for one token of SHORT_PROMPT, which only asks whether it hangs, goes to tokens.log and is not
counted. After SIGUSR1 it is healthy and generates nothing, like vLLM with a frozen worker.

With --hosts it does what vLLM 0.30.0 was seen to do over two hosts. The head's port opens once
every worker has joined, whatever its release, and no worker joins later. Each step needs every
worker, and the head stays healthy without one. A worker outlives its head.
"""

import argparse
import fcntl
import itertools
import json
import os
import random
import re
import signal
import socket
import ssl
import subprocess
import sys
import threading
import time
from collections import Counter
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

parser = argparse.ArgumentParser(allow_abbrev=False)
parser.add_argument("--bind", default="127.0.0.1")
parser.add_argument("--port", type=int, required=True)
parser.add_argument("--model")
parser.add_argument("--note", nargs="*", help="ignored, to make a new release or carry text")
parser.add_argument("--answer", default="Paris")
parser.add_argument("--first-token", type=float, default=0, help="seconds")
parser.add_argument("--per-token", type=float, default=0, help="seconds")
parser.add_argument("--load-seconds", type=float, default=0)
parser.add_argument("--exit-at-start", type=int, metavar="STATUS")
parser.add_argument("--exit-at-request", type=int, metavar="N")
parser.add_argument("--fail-from-request", type=int, metavar="N")
parser.add_argument("--hang", action="store_true", help="healthy, but never generates")
parser.add_argument("--chat-only", type=int, nargs="?", const=404, metavar="STATUS")
parser.add_argument("--base", default="/v1", help="OpenVINO's model server has /v3")
parser.add_argument("--models", nargs="*", default=["scripted"], help="with none, it has no list")
parser.add_argument("--serves", nargs="*", metavar="MODEL", help="by default any, as llama.cpp")
parser.add_argument("--tls", metavar="NAME", help="of NAME.crt and NAME.key")
parser.add_argument("--flat", action="store_true", help="give every document the same score")
parser.add_argument("--strict", action="store_true", help="refuse ignore_eos")
parser.add_argument("--refuse", metavar="FIELD", help="as FastDeploy does, with HTTP 500")
parser.add_argument("--lax-chat", action="store_true", help="its chat route ignores that field")
parser.add_argument("--stumble", type=int, default=0, metavar="N", help="fail N requests first")
parser.add_argument("--think", action="store_true", help="all that it says is reasoning")
parser.add_argument("--worker", action="store_true", help="leave a detached child running")
parser.add_argument("--leak", action="store_true", help="print the API key")
parser.add_argument("--garble", action="store_true", help="answer as a model with NaNs does")
parser.add_argument("--endless", action="store_true", help="ignore max_tokens")
parser.add_argument("--ends-after", type=int, metavar="N", help="tokens, if the prompt is long")
parser.add_argument("--thinks-for", type=int, default=0, metavar="N", help="tokens, in a chat")
parser.add_argument("--context", type=int, default=100_000)
parser.add_argument("--open", nargs="?", const="", metavar="ENDING", help="a route needs no key")
parser.add_argument("--only-at", type=int, metavar="PORT", help="other replicas have no faults")
parser.add_argument("--slower", type=float, default=1, metavar="FACTOR")
parser.add_argument("--noise", type=float, default=0, help="the spread of requests' speeds")
parser.add_argument("--only-on", metavar="HOSTNAME", help="elsewhere it has no faults")
parser.add_argument("--card-share", type=float, help="hold its stand-in cards; with 1, alone")
parser.add_argument("--slots", type=int, default=10_000, help="more requests wait in a queue")
parser.add_argument("--per-word", type=float, default=0, help="seconds for each word of a prompt")
parser.add_argument("--spins", type=float, default=0, help="seconds of CPU for a long prompt")
parser.add_argument("--metrics", action="store_true", help="some of vLLM's")
parser.add_argument("--compiles", type=float, metavar="SECONDS", help="unless it has a cache")
parser.add_argument("--hosts", type=int, default=1)
parser.add_argument("--rank", type=int, default=0)
parser.add_argument("--head")
options = parser.parse_args()
if options.only_on not in (None, socket.gethostname()) or options.only_at not in (
    None,
    options.port,
):
    faults = ["exit_at_start", "fail_from_request", "hang", "garble", "slower"]
    vars(options).update({fault: parser.get_default(fault) for fault in faults})
LONG_PROMPT, MASTER_PORT = 20, 29501
workers, stepping = [], threading.Lock()
SHORT_PROMPT = "1, 1000, 2000"
numbers, attempts = itertools.count(1), itertools.count()
slots, counts, counting = threading.Semaphore(options.slots), Counter(), threading.Lock()
signal.signal(signal.SIGUSR1, lambda *_: vars(options).update(hang=True))


def count_up(**changes):
    with counting:
        counts.update(changes)


def step(seconds):
    time.sleep(seconds)
    with stepping:
        has_lost_one = not all(map(takes_a_step, workers))
    while options.hang or has_lost_one:
        time.sleep(1)


def takes_a_step(worker):
    with suppress(OSError):
        worker.sendall(b".")
        return worker.recv(1)
    return False


def await_workers():
    master, notes = socket.create_server(("", MASTER_PORT)), [options.note]
    while len(workers) < options.hosts - 1:
        workers.append(master.accept()[0])
        worker = json.loads(workers[-1].recv(1000))
        options.garble |= worker["garble"]
        notes.append(worker["note"])
    note("joined.log", notes)
    return master


def work_for_head():
    # A real worker first imports for a while.
    time.sleep(0.7)
    while (link := socket.socket()).connect_ex((options.head, MASTER_PORT)):
        link.close()
        time.sleep(0.1)
    with suppress(OSError):
        link.sendall(json.dumps({"note": options.note, "garble": options.garble}).encode())
        while link.recv(1):
            link.sendall(b".")
    threading.Event().wait()


def metrics_page():
    """As vLLM 0.30.0 was seen to: during a prompt its counters stand still, and its cache fills."""
    first = "time_to_first_token_seconds"
    values = {
        "num_requests_running{}": counts["running"],
        "num_requests_waiting{}": counts["waiting"],
        "kv_cache_usage_perc{}": counts["cached"] / 1e6,
        "generation_tokens_total{}": counts["tokens"],
        "iteration_tokens_total_count{}": counts["tokens"],
        f'{first}_bucket{{le="1.0"}}': counts["quick"],
        f'{first}_bucket{{le="+Inf"}}': counts["begun"],
    }
    return "".join(f"vllm:{name} {value}\n" for name, value in values.items())


def compile_once():
    """Like Inductor, it reads back what it has left in its folder, and dies of a damaged file."""
    graph = Path(os.environ.get("TORCHINDUCTOR_CACHE_DIR", "inductor"), "fxgraph/model")
    if not graph.exists():
        time.sleep(options.compiles)
        graph.parent.mkdir(parents=True, exist_ok=True)
        graph.write_text(json.dumps(socket.gethostname()))
    note("compiled.log", json.loads(graph.read_text()))


def hold_cards():
    """As standins/standin.py does. The stand-in for nvidia-smi holds each for a moment too."""
    for card in os.environ["CUDA_VISIBLE_DEVICES"].split(","):
        signal.alarm(5)
        descriptor = os.open(f"/etc/standin-cards/{card}", os.O_RDONLY)
        fcntl.flock(descriptor, fcntl.LOCK_SH if options.card_share < 1 else fcntl.LOCK_EX)
    signal.alarm(0)


if options.card_share:
    hold_cards()


def note(file, entry):
    with open(file, "a") as log:
        log.write(json.dumps(entry) + "\n")


def is_short(body):
    prompt = body["messages"][0]["content"] if "messages" in body else body["prompt"]
    return (prompt, body["max_tokens"]) == (SHORT_PROMPT, 1)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        if not self.admits():
            return
        if self.path == "/health" or (options.models and self.path == f"{options.base}/models"):
            self.reply(200, {"data": [{"id": model} for model in options.models]})
        elif self.path == "/metrics" and options.metrics:
            self.reply(200, metrics_page())
        else:
            self.reply(404, {"detail": "Not Found"})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        chat = self.path.endswith("/chat/completions")
        if not self.admits():
            return
        if not self.path.startswith(f"{options.base}/"):
            self.reply(404, {"detail": "Not Found"})
        elif self.path.endswith("/embeddings"):
            self.reply(404, {})
        elif body.get("max_tokens", 0) > options.context:
            self.reply(400, {"error": {"message": "max_tokens is too large"}})
        elif options.chat_only and not chat:
            self.reply(options.chat_only, {"detail": "only chat is served"})
        elif options.serves and body["model"] not in options.serves:
            self.reply(404, {"error": {"message": f"The model `{body['model']}` does not exist."}})
        elif self.path.endswith("/rerank"):
            self.rerank(body)
        elif options.strict and "ignore_eos" in body:
            self.reply(422, {"detail": "unexpected field ignore_eos"})
        elif options.refuse in body and not (chat and options.lax_chat):
            # FastDeploy 2.6, entrypoints/openai/api_server.py:595 and serving_completion.py:194.
            error = {"message": f"{options.refuse} is disabled", "type": "invalid_request"}
            self.reply(500, {"error": error})
        elif not is_short(body) and next(attempts) < options.stumble:
            self.reply(500, {"error": {"message": "no worker yet", "type": "internal_error"}})
        else:
            self.queue_up(body, chat)

    def queue_up(self, body, chat):
        number, self.arrived = 0 if is_short(body) else next(numbers), time.monotonic()
        note("requests.log" if number else "tokens.log", body)
        count_up(waiting=1)
        with slots:
            count_up(waiting=-1, running=1)
            try:
                self.generate(body, chat, number)
            finally:
                count_up(running=-1)

    def admits(self):
        key = os.environ.get("API_KEY")
        is_open = options.open is not None and self.path.endswith(options.open)
        if key and not is_open and self.headers["Authorization"] != f"Bearer {key}":
            return self.reply(401, {"error": "Unauthorized"})
        if time.monotonic() < loaded_at:
            return self.reply(503, {"error": {"message": "loading"}})
        return True

    def rerank(self, body):
        """By the words in common. vLLM 0.30.0, entrypoints/pooling/scoring/protocol.py."""
        query, *texts = (re.findall(r"\w+", text) for text in (body["query"], *body["documents"]))
        scores = [0 if options.flat else len({*query} & {*text}) for text in texts]
        results = [{"index": index, "relevance_score": score} for index, score in enumerate(scores)]
        results.sort(key=lambda result: -result["relevance_score"])
        usage = {"prompt_tokens": sum(len(query) + len(text) for text in texts)}
        self.reply(200, {"results": results, "usage": usage})

    def generate(self, body, chat, number):
        prompt = body["messages"][0]["content"] if chat else body["prompt"]
        if number == options.exit_at_request:
            print("fatal: out of memory", flush=True)
            os._exit(3)
        step(options.first_token)
        while len(prompt.split()) >= LONG_PROMPT and time.thread_time() < options.spins:
            pass
        for _ in prompt.split() if options.per_word else ():
            step(options.per_word)
            count_up(cached=1)
        count_up(begun=1, quick=time.monotonic() - self.arrived <= 1)
        count = body["max_tokens"] if body.get("ignore_eos") else min(body["max_tokens"], 3)
        is_adapter = body.get("model") in options.models[1:]
        if len(prompt.split()) >= LONG_PROMPT:
            count = count if options.ends_after is None else options.ends_after
        thoughts = min(options.thinks_for, body["max_tokens"]) if chat else 0
        count = min(count + thoughts, body["max_tokens"])
        words = [" hmm"] * thoughts + [body["model"] if is_adapter else options.answer]
        words = (words + [" word"] * count)[:count]
        # NaN logits make token 0 the greatest, and in GPT-2's vocabulary and its heirs that is "!".
        words = ["!"] * count if options.garble else words
        pace = options.per_token * options.slower * random.lognormvariate(0, options.noise)
        if not body.get("stream"):
            step(pace * max(0, count - 1))
            count_up(tokens=count)
            self.reply(200, {"choices": [{"text": "".join(words)}]})
            return
        self.send_response(200)
        self.send_header("Served-By", socket.gethostname())
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        for index, word in enumerate(itertools.cycle(words) if options.endless else words):
            step(pace if index else 0)
            count_up(tokens=1)
            is_thought = options.think or index < thoughts
            said = {"content" if chat else "text": "" if is_thought else word}
            if is_thought:
                # Beside the text: FastDeploy 2.6, entrypoints/openai/serving_completion.py:575.
                said["reasoning_content"] = word
            self.event({"choices": [{"delta": said} if chat else said]})
        if options.fail_from_request and number >= options.fail_from_request:
            print(f"request {number} has failed on port {options.port}", flush=True)
            self.event({"error": {"message": "the cache is full"}})
        self.event(
            {"choices": [{"finish_reason": "length" if count == body["max_tokens"] else "stop"}]}
        )
        usage = {"prompt_tokens": len(prompt.split()), "completion_tokens": count}
        self.event({"choices": [], "usage": usage})
        self.wfile.write(b"0\r\n\r\n")

    def event(self, data):
        line = f"data: {json.dumps(data)}\n\n".encode()
        self.wfile.write(b"%x\r\n%s\r\n" % (len(line), line))

    def reply(self, status, data):
        body = (data if isinstance(data, str) else json.dumps(data)).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 256

    def handle_error(self, request, address):
        pass


worker = options.worker and subprocess.Popen(["sleep", "600"], start_new_session=True).pid
note("starts.log", {"pid": os.getpid(), "worker": worker, "argv": sys.argv, "env": {**os.environ}})
print("scripted engine starting", flush=True)
if options.leak:
    print(f"key is {os.environ['API_KEY']}", flush=True)
if options.exit_at_start is not None:
    print("error: no card has enough free memory", file=sys.stderr, flush=True)
    print("\n".join(f"shutting down part {part}" for part in range(40)))
    sys.stdout.buffer.write(b"not UTF-8: \xff\n")
    sys.exit(options.exit_at_start)
if options.compiles is not None:
    compile_once()
if options.rank:
    work_for_head()
master = options.hosts > 1 and await_workers()
loaded_at = time.monotonic() + options.load_seconds
server = Server((options.bind, options.port), Handler)
if options.tls:
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(f"{options.tls}.crt", f"{options.tls}.key")
    server.socket = context.wrap_socket(server.socket, True, do_handshake_on_connect=False)
server.serve_forever()
