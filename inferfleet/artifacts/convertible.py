"""Decides whether a safetensors model is one that convert.py is known to get right.

A wrong conversion does not crash: it loads, and answers a little worse. So this lists what is
allowed, and refuses everything else.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from inferfleet.errors import Failure

SIZES = (
    "hidden_size",
    "intermediate_size",
    "max_position_embeddings",
    "num_attention_heads",
    "num_hidden_layers",
    "vocab_size",
    "bos_token_id",
    "eos_token_id",
)
# Settings that must be absent or have this value.
_PLAIN_LLAMA = {
    "attention_bias": False,
    "hidden_act": "silu",
    "mlp_bias": False,
    "partial_rotary_factor": 1,
    "quantization_config": None,
    "rope_interleaved": False,
    "rope_scaling": None,
    "sliding_window": None,
}
# What llama.cpp calls the "smollm" pre-tokenizer: single digits, then GPT-2's pattern.
_SMOLLM_SPLITS = [
    {"type": "Digits", "individual_digits": True},
    {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True},
]
_BPE_EXTRAS = (
    "byte_fallback",
    "continuing_subword_prefix",
    "dropout",
    "end_of_word_suffix",
    "ignore_merges",
)


@dataclass(frozen=True)
class Description:
    config: dict[str, Any]
    tokenizer: dict[str, Any]
    chat_template: str | None

    @property
    def rope(self) -> dict[str, Any]:
        older = {"rope_theta": self.config.get("rope_theta", 10_000)}
        return older | dict(self.config.get("rope_parameters") or {})

    @property
    def tokens(self) -> dict[int, str]:
        learned = {number: text for text, number in self.tokenizer["model"]["vocab"].items()}
        return learned | {t["id"]: t["content"] for t in self.tokenizer.get("added_tokens", [])}


def refusal(reason: str) -> Failure:
    return Failure(
        f"cannot convert this model to GGUF: {reason}.\n"
        "inferfleet converts plain Llama models with SmolLM's tokenizer only. Name a GGUF build "
        "of the model (the hub's often end in -GGUF), or make one with llama.cpp's "
        "convert_hf_to_gguf.py and write model: ./that.gguf."
    )


def describe(folder: Path) -> Description:
    """Read a model's JSON files, or raise Failure with advice."""
    template_file = folder / "chat_template.jinja"
    try:
        template = _read(folder / "tokenizer_config.json").get("chat_template")
        model = Description(
            _read(folder / "config.json"),
            _read(folder / "tokenizer.json"),
            template_file.read_text("utf-8") if template_file.exists() else template,
        )
        reason = next(_architecture_faults(model), None) or next(_tokenizer_faults(model), None)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        reason = f"its config or tokenizer is not laid out as expected ({error!r})"
    if reason:
        raise refusal(reason)
    return model


def check_convertible(folder: str) -> None:
    describe(Path(folder))


def _read(path: Path) -> Any:
    return json.loads(path.read_bytes()) if path.exists() else {}


def _architecture_faults(model: Description) -> Iterator[str]:
    config = model.config
    if config.get("architectures") != ["LlamaForCausalLM"]:
        yield f"its architecture is {', '.join(config.get('architectures') or ['not stated'])}"
    for key in SIZES:
        if not isinstance(config.get(key), int):
            yield f"its {key} is not one whole number"
    head_size = config["hidden_size"] / max(config["num_attention_heads"], 1)
    for key, plain in (_PLAIN_LLAMA | {"head_dim": head_size}).items():
        if config.get(key) not in (None, plain):
            yield f"its config sets {key} to {json.dumps(config[key])}"
    if model.rope.get("rope_type", "default") != "default":
        yield f"it uses {model.rope['rope_type']} rope scaling"


def _tokenizer_faults(model: Description) -> Iterator[str]:
    tokenizer, bpe = model.tokenizer, model.tokenizer["model"]
    splits = [
        {key: value for key, value in split.items() if key != "trim_offsets"}
        for split in (tokenizer.get("pre_tokenizer") or {}).get("pretokenizers", [])
    ]
    if bpe.get("type") != "BPE" or any(bpe.get(key) for key in _BPE_EXTRAS):
        yield "its tokenizer is not plain byte-level BPE"
    if splits != _SMOLLM_SPLITS or tokenizer.get("normalizer"):
        yield "its tokenizer splits or normalizes text differently from SmolLM's"
    if (tokenizer.get("post_processor") or {}).get("type") not in (None, "ByteLevel"):
        yield "its tokenizer adds tokens of its own to each prompt"
    if any(t.get("lstrip") or t.get("rstrip") for t in tokenizer.get("added_tokens", [])):
        yield "its added tokens swallow the spaces around them"
    if sorted(model.tokens) != list(range(model.config["vocab_size"])):
        yield "its tokenizer and its config disagree on the vocabulary"
    if not isinstance(model.chat_template, str | None):
        yield "it has several chat templates"
