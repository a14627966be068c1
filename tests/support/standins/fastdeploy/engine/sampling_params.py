from dataclasses import dataclass


@dataclass
class SamplingParams:
    max_tokens: int
    min_tokens: int = 1
    top_p: float = 1
    temperature: float = 1
    reasoning_max_tokens: int = None
