import os
import threading
import time

import standin
from fastdeploy.engine.args_utils import EngineArgs
from fastdeploy.engine.engine import LLMEngine
from fastdeploy.utils import FlexibleArgumentParser

parser = EngineArgs.add_cli_args(FlexibleArgumentParser(allow_abbrev=False))
parser.add_argument("--host", default="0.0.0.0")
parser.add_argument("--port", type=int)
parser.add_argument("--metrics-port", type=int)
args = parser.parse_args()
# Traffic from before a benchmark, which accepted nothing. Then three drafts in four are accepted.
steps = []
EARLIER_DRAFTS = 1000


class Metrics(standin.Handler):
    def do_GET(self):
        counts = {"accepted": 3 * len(steps), "draft": 4 * len(steps) + EARLIER_DRAFTS}
        line = 'fastdeploy:spec_decode_num_{}_tokens_total{{pid="7"}} {:.1f}\n'
        lines = (line.format(*pair) for pair in counts.items() if args.speculative_config)
        self.reply(200, "".join(lines))


class Api(standin.Handler):
    def do_GET(self):
        if self.path == "/health":
            self.reply(200 if self.is_well() else 304)
        elif self.admits():
            self.reply(200, {"data": [{"id": args.served_model_name or args.model}]})

    def do_POST(self):
        body = self.body()
        if not self.is_well():
            self.reply(304)
        elif self.admits():
            (self.embed if args.runner == "pooling" else self.generate)(body)

    def is_well(self):
        return time.monotonic() > well_from

    def admits(self):
        key = os.environ.get("FD_API_KEY")
        return not key or self.headers["Authorization"] == f"Bearer {key}" or self.reply(401)

    def embed(self, body):
        vector = [body["input"].count(letter) for letter in "abcdefghijklmnopqrstuvwxyz"]
        usage = {"prompt_tokens": len(body["input"].split())}
        self.reply(200, {"data": [{"embedding": vector}], "usage": usage})

    def generate(self, body):
        """Only min_tokens holds a reply to its length, and only top_p makes it greedy."""
        prompt = body.get("prompt") or body["messages"][0]["content"]
        length = len(prompt if isinstance(prompt, list) else prompt.split())
        count = min(body["max_tokens"], max(body.get("min_tokens", 1), 2))
        words = ["Paris" if body.get("top_p") == 0 else "Lyon"] + [" word"] * (count - 1)
        steps.append(count)
        choices = [{"text": w} if "prompt" in body else {"delta": {"content": w}} for w in words]
        events = [{"choices": [choice]} for choice in [*choices, {"finish_reason": "length"}]]
        usage = {"prompt_tokens": length, "completion_tokens": count}
        self.stream([*events, {"choices": [], "usage": usage}])


# After a failed start it just returns, and so exits with 0.
if LLMEngine(args).start(args.metrics_port):
    well_from = time.monotonic() + float(os.environ.get("STANDIN_304_SECONDS", 0.5))
    metrics = standin.Server(("0.0.0.0", args.metrics_port), Metrics)
    threading.Thread(target=metrics.serve_forever, daemon=True).start()
    standin.Server((args.host, args.port), Api).serve_forever()
