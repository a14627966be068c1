"""vLLM's `LLM` API, for passes.py."""

from __future__ import annotations

import argparse
import json
import os
import sys
from pathlib import Path
from typing import Any

import vllm
from vllm.engine.arg_utils import EngineArgs, FlexibleArgumentParser


def engine_arguments(flags: list[str]) -> dict[str, Any]:
    """Read by vLLM's own parser, which leaves the flags of its HTTP server aside."""
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser(allow_abbrev=False))
    usual, given = (vars(parser.parse_known_args(words)[0]) for words in ([], flags))
    return {name: value for name, value in given.items() if value != usual[name]}


def chat_arguments(flags: list[str], template_fields: dict[str, Any]) -> dict[str, Any]:
    """The server's flags that shape a chat's prompt, as `LLM.chat` takes them."""
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--chat-template")
    parser.add_argument("--chat-template-content-format")
    parser.add_argument("--default-chat-template-kwargs", type=json.loads, default={})
    given = vars(parser.parse_known_args(flags)[0])
    if os.path.isfile(template := given["chat_template"] or ""):
        given["chat_template"] = Path(template).read_text(encoding="utf-8")
    elif template and "{" not in template:
        sys.exit(f"The chat template {template} is not a file in the working folder.")
    given["chat_template_kwargs"] = {**given.pop("default_chat_template_kwargs"), **template_fields}
    return {name: value for name, value in given.items() if value}


class Engine:
    def __init__(self, flags: list[str], settings: dict[str, Any]) -> None:
        newer = getattr(getattr(vllm, "exceptions", None), "VLLMClientError", ValueError)
        self.refusals = (ValueError, newer)
        self.settings = settings
        request = dict(settings["request"])
        self.template = chat_arguments(flags, request.pop("chat_template_kwargs", {}))
        # Before the model loads, so that a bad field fails at once.
        if settings["task"] == "embed":
            self.pooling = vllm.PoolingParams(**request)
        else:
            request = {"temperature": 0, **request, "max_tokens": settings["max_tokens"]}
            self.sampling = {
                False: vllm.SamplingParams(**request),
                True: vllm.SamplingParams(**{**request, "ignore_eos": True}),
            }
        self.llm = vllm.LLM(**engine_arguments(flags))

    def run(self, prompts: list[str], fixed_length: bool) -> list[dict[str, Any]]:
        # Older releases put first what they had accepted of a call that they then turned down.
        results = self._call(prompts, fixed_length)[-len(prompts) :]
        return [{**self._output(one), "input_tokens": len(one.prompt_token_ids)} for one in results]

    def _call(self, prompts: list[str], fixed_length: bool) -> Any:
        if self.settings["task"] == "embed":
            return self.llm.embed(prompts, pooling_params=self.pooling, use_tqdm=False)
        sampling = self.sampling[fixed_length]
        if self.settings["chat"]:
            chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
            return self.llm.chat(chats, sampling, use_tqdm=False, **self.template)
        return self.llm.generate(prompts, sampling, use_tqdm=False)

    def _output(self, result: Any) -> dict[str, Any]:
        if self.settings["task"] == "embed":
            return {"embedding": result.outputs.embedding}
        reply = result.outputs[0]
        if not reply.token_ids:
            return {"error": f"the engine gave no token, and finish reason {reply.finish_reason}"}
        ending = {"finish_reason": reply.finish_reason, "output_tokens": len(reply.token_ids)}
        return {"text": reply.text, **ending}
