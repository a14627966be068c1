"""FastDeploy's `LLM` API, for passes.py."""

from __future__ import annotations

import os
import sys
import threading
from dataclasses import fields
from typing import Any

from fastdeploy.engine.args_utils import EngineArgs
from fastdeploy.engine.sampling_params import SamplingParams
from fastdeploy.entrypoints.llm import LLM
from fastdeploy.utils import EngineError, FlexibleArgumentParser


def engine_arguments(flags: list[str]) -> dict[str, Any]:
    """Read by FastDeploy's own parser, which leaves the flags of its HTTP server aside."""
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser(allow_abbrev=False))
    usual, given = (vars(parser.parse_known_args(words)[0]) for words in ([], flags))
    names = [field.name for field in fields(EngineArgs)]
    return {name: given[name] for name in names if given.get(name) != usual.get(name)}


class Engine:
    refusals = (ValueError, EngineError)

    def __init__(self, flags: list[str], settings: dict[str, Any]) -> None:
        self.chat, self.max_tokens = settings["chat"], settings["max_tokens"]
        request = {**settings["request"], "max_tokens": self.max_tokens}
        self.template = request.pop("chat_template_kwargs", None)
        # It takes a temperature of 0 for 1, so greedy is spelt with top_p.
        request = request if request.get("temperature") else {"top_p": 0, **request}
        self.sampling = {
            False: SamplingParams(**request),
            True: SamplingParams(**{**request, "min_tokens": self.max_tokens}),
        }
        self.llm = LLM(**engine_arguments(flags))
        # The constructor ignores a failed start, and generate() would then wait for ever.
        engine = self.llm.llm_engine
        if engine.worker_proc.poll() is not None or not engine._worker_processes_ready():
            sys.exit("Failed to launch worker processes")
        threading.Thread(target=self._end_with_the_workers, daemon=True).start()

    def _end_with_the_workers(self) -> None:
        self.llm.llm_engine.worker_proc.wait()
        if threading.main_thread().is_alive():
            print("Worker process has died in the background", file=sys.stderr, flush=True)
            os._exit(1)

    def run(self, prompts: list[str], fixed_length: bool) -> list[dict[str, Any]]:
        sampling = self.sampling[fixed_length]
        if self.chat:
            chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
            results = self.llm.chat(chats, sampling, False, chat_template_kwargs=self.template)
        else:
            results = self.llm.generate(prompts, sampling, False)
        return [self._output(result) for result in results]

    def _output(self, result: Any) -> dict[str, Any]:
        if result.error_code != 200:
            return {"error": str(result.error_msg)}
        reply, count = result.outputs, len(result.outputs.token_ids)
        return {
            "text": reply.text,
            **({"reasoning": reply.reasoning_content} if reply.reasoning_content else {}),
            "finish_reason": "length" if count >= self.max_tokens else "stop",
            "output_tokens": count,
            **({"input_tokens": len(result.prompt_token_ids)} if result.prompt_token_ids else {}),
        }
