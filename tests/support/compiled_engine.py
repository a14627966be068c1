"""A real model behind torch.compile, as a user's own server: greedy, and one request at a time.

Run it with a Python that has torch and transformers: compiled_engine.py MODEL BIND PORT.
"""

import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, StaticCache

CONTEXT = 256
folder, bind, port = sys.argv[1:]
tokenizer = AutoTokenizer.from_pretrained(folder)
model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
cache, turn = StaticCache(config=model.config, max_cache_len=CONTEXT), threading.Lock()
compiled = torch.compile(model)


def generate(prompt, count):
    """Only the step for one token is compiled, as its shapes never change."""
    with turn, torch.no_grad():
        cache.reset()
        forward, tokens = model, torch.tensor([prompt])
        for _ in range(min(count, CONTEXT - len(prompt))):
            logits = forward(input_ids=tokens, past_key_values=cache).logits
            forward, tokens = compiled, logits[:, -1:].argmax(-1)
            yield tokenizer.decode(tokens[0])


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.begin(200 if self.path == "/v1/models" else 404)
        self.wfile.write(json.dumps({"data": [{"id": "compiled"}]}).encode())

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path != "/v1/completions":
            return self.begin(404)
        self.begin(200)
        prompt = tokenizer.encode(body["prompt"])
        pieces = list(generate(prompt, body["max_tokens"]))
        usage = {"prompt_tokens": len(prompt), "completion_tokens": len(pieces)}
        events = [{"choices": [{"text": piece}]} for piece in pieces]
        events.append({"choices": [{"finish_reason": "length"}], "usage": usage})
        return self.wfile.write("".join(f"data: {json.dumps(e)}\n\n" for e in events).encode())

    def begin(self, status):
        self.send_response(status)
        self.end_headers()


list(generate(tokenizer.encode("One, two,"), 4))
ThreadingHTTPServer((bind, int(port)), Handler).serve_forever()
