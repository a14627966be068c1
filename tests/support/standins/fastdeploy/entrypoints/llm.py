import os
import time
from types import SimpleNamespace

import standin
from fastdeploy.engine.args_utils import EngineArgs
from fastdeploy.engine.engine import LLMEngine
from fastdeploy.utils import EngineError


class LLM:
    """Answers a prompt with itself in capitals. A test steers it with files in /etc."""

    def __init__(self, model, **arguments):
        self.llm_engine = LLMEngine(EngineArgs(model=model, **arguments))
        self.llm_engine.start()

    def generate(self, prompts, sampling_params=None, use_tqdm=True):
        standin.note("/etc/standin-calls.log", {"prompts": prompts, **vars(sampling_params)})
        if any(len(prompt.split()) >= self.llm_engine.args.max_model_len for prompt in prompts):
            raise EngineError("Input text is too long")
        if "fatal" in prompts and os.path.exists("/etc/standin-fragile"):
            self.llm_engine.worker_proc.kill()
            self.llm_engine.is_ready = False
        while not self.llm_engine.is_ready or os.path.exists("/etc/standin-slow"):
            time.sleep(0.05)
        return [self._result(prompt, sampling_params) for prompt in prompts]

    def _result(self, prompt, sampling):
        tokens = [5] * max(sampling.min_tokens, 2)
        outputs = SimpleNamespace(text=prompt.upper(), token_ids=tokens, reasoning_content=None)
        return SimpleNamespace(outputs=outputs, prompt_token_ids=prompt.split(), error_code=200)
