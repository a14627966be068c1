"""SGLang's `Engine` API, for passes.py.

That API has no chat call, so requests go through the server's own handlers, without HTTP.
"""

from __future__ import annotations

import asyncio
import json
from typing import Any

import sglang
from sglang.srt.entrypoints.openai import protocol
from sglang.srt.entrypoints.openai.serving_completions import OpenAIServingCompletion
from sglang.srt.entrypoints.openai.serving_embedding import OpenAIServingEmbedding
from sglang.srt.server_args import prepare_server_args


class Engine:
    # A handler answers each prompt by itself, also one that it turns down.
    refusals = ()

    def __init__(self, flags: list[str], settings: dict[str, Any]) -> None:
        self.settings, self.embeds = settings, settings["task"] == "embed"
        # Before the model loads, so that a bad field fails at once.
        self._request("a", fixed_length=False)
        self.engine = sglang.Engine(server_args=prepare_server_args(flags))
        manager = self.engine.tokenizer_manager
        generating = manager.serving_chat_class if settings["chat"] else OpenAIServingCompletion
        handler = OpenAIServingEmbedding if self.embeds else generating
        self.handler = handler(manager, self.engine.template_manager)

    def run(self, prompts: list[str], fixed_length: bool) -> list[dict[str, Any]]:
        async def answer_all() -> list[dict[str, Any]]:
            return await asyncio.gather(*(self._answer(one, fixed_length) for one in prompts))

        return list(self.engine.loop.run_until_complete(answer_all()))

    def _request(self, prompt: str, fixed_length: bool) -> Any:
        if self.embeds:
            return protocol.EmbeddingRequest(**self.settings["request"], input=prompt)
        fields = {"temperature": 0, **self.settings["request"], "stream": False}
        fields["max_tokens"] = self.settings["max_tokens"]
        if fixed_length:
            fields["ignore_eos"] = True
        if self.settings["chat"]:
            chat = [{"role": "user", "content": prompt}]
            return protocol.ChatCompletionRequest(**fields, messages=chat)
        return protocol.CompletionRequest(**fields, prompt=prompt)

    async def _answer(self, prompt: str, fixed_length: bool) -> dict[str, Any]:
        response = await self.handler.handle_request(self._request(prompt, fixed_length), None)
        reply = json.loads(response.body) if hasattr(response, "body") else response.model_dump()
        if "usage" not in reply:
            return {"error": str(reply.get("error", reply).get("message"))[:500]}
        counts = {"input_tokens": reply["usage"]["prompt_tokens"]}
        if self.embeds:
            return {"embedding": reply["data"][0]["embedding"], **counts}
        choice = reply["choices"][0]
        if choice["finish_reason"] == "abort":
            return {"error": "the engine gave the prompt up"}
        message = choice.get("message") or {"content": choice["text"]}
        reasoning = message.get("reasoning_content")
        return {
            "text": message["content"] or "",
            **({"reasoning": reasoning} if reasoning else {}),
            "finish_reason": choice["finish_reason"],
            "output_tokens": reply["usage"]["completion_tokens"],
            **counts,
        }
