"""What a model's config.json and the sizes of its files say about where it can run."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from itertools import takewhile
from typing import Any

from inferfleet.errors import SettingError

CONFIG = "config.json"


@dataclass(frozen=True)
class Shape:
    heads: int
    kv_heads: int
    context: int | None = None
    layers: int = 0
    head_size: int = 0
    # With latent attention: the numbers that a layer keeps for a token, on every card.
    latent_size: int = 0
    # Some layers keep less than a whole context, so the KV figure is only an upper bound.
    is_windowed: bool = False
    # The bytes that the weights take once loaded, and whether they are quantized already.
    weights: int | None = None
    is_quantized: bool = False

    # A release's id hashes the fields above, so what corrects them stands here.
    # The layers that keep the whole context, in a model that also has others.
    full_layers: int | None = None
    # The bytes of the weights that an index names, or else of those in Mistral's format.
    indexed_weights: int | None = None
    model_type: str | None = None
    # Repositories from which the model takes code or parts of itself, as it loads.
    other_repositories: Sequence[str] = ()

    def recorded(self) -> dict[str, Any]:
        return dict(takewhile(lambda item: item[0] != "full_layers", asdict(self).items()))

    @property
    def loaded_weights(self) -> int | None:
        return self.indexed_weights or self.weights

    def kv_numbers(self, shards: int) -> int:
        """How many numbers each card keeps for each token."""
        per_layer = self.latent_size or 2 * max(1, self.kv_heads // shards) * self.head_size
        return (self.full_layers or self.layers) * per_layer


# For `validate` and `render`, which cannot read a model on the hosts or the hub.
_PUBLISHED = {
    r"ERNIE-4\.5-21B-A3B(-(Base|Thinking))?(-(Paddle|PT))?": Shape(20, 4, 131072),
    r"ERNIE-4\.5-300B-A47B(-Base)?(-(Paddle|PT))?": Shape(64, 8, 131072),
    r"Llama-2-70b(-chat)?-hf": Shape(64, 8, 4096),
}


def published_shape(name: str) -> Shape | None:
    known = (shape for pattern, shape in _PUBLISHED.items() if re.fullmatch(pattern, name, re.I))
    return next(known, None)


def read_shape(
    text: str | None,
    sizes: Mapping[str, int | None],
    indexes: Mapping[str, Sequence[str]] | None = None,
) -> Shape | None:
    """None for a model without config.json, or with one that does not describe a transformer."""
    if text is None:
        return None
    try:
        outer = dict(json.loads(text.removeprefix("\ufeff")))
        config = outer | dict(outer.get("text_config") or {})
    except (ValueError, TypeError, RecursionError) as error:
        raise SettingError(f"its {CONFIG} is damaged ({error}). Fetch it again.", "model") from None
    heads = _number(config, "num_attention_heads", "n_head")
    if not heads:
        return None
    latent = _number(config, "kv_lora_rank")
    weights, is_quantized = _weights(sizes), bool(config.get("quantization_config"))
    is_wide = (config.get("dtype") or config.get("torch_dtype")) == "float32" and not is_quantized
    indexed = _indexed_weights(sizes, indexes or {})
    return Shape(
        heads=heads,
        kv_heads=_number(config, "num_key_value_heads", "num_kv_heads") or heads,
        context=_context(config),
        layers=_number(config, "num_hidden_layers", "n_layer"),
        head_size=_number(config, "head_dim") or _number(config, "hidden_size", "n_embd") // heads,
        latent_size=latent and latent + _number(config, "qk_rope_head_dim"),
        is_windowed=any(map(config.get, ("sliding_window", "layer_types", "multi_query"))),
        # Engines load 32-bit weights as 16-bit ones.
        weights=weights and weights // (2 if is_wide else 1),
        is_quantized=is_quantized,
        full_layers=_full_layers(config),
        indexed_weights=indexed and indexed // (2 if is_wide else 1),
        model_type=str(outer.get("model_type") or "") or None,
        other_repositories=_other_repositories(outer),
    )


def _number(config: Mapping[str, Any], *names: str) -> int:
    values = (config.get(name) for name in names)
    return next((value for value in values if type(value) is int and value > 0), 0)


def _context(config: Mapping[str, Any]) -> int | None:
    """The most that any engine would allow, so that nothing is refused wrongly."""
    names = ("max_position_embeddings", "n_positions", "model_max_length", "seq_length")
    longest = max(_number(config, name) for name in names)
    scaling = config.get("rope_scaling") or config.get("rope_parameters")
    if isinstance(scaling, dict) and isinstance(factor := scaling.get("factor"), int | float):
        original = _number(scaling, "original_max_position_embeddings") or longest
        longest = max(longest, int(original * min(factor, 1e6)))
    return longest or None


def _weights(sizes: Mapping[str, int | None]) -> int | None:
    """One copy of them: a folder may also hold other formats, and a draft model below it."""
    for pattern in (r"(?!consolidated)[^/]*\.safetensors", r"pytorch_model[^/]*\.bin"):
        if found := [size for name, size in sizes.items() if re.fullmatch(pattern, name)]:
            return None if None in found else sum(filter(None, found))
    return None


def _indexed_weights(
    sizes: Mapping[str, int | None], indexes: Mapping[str, Sequence[str]]
) -> int | None:
    """A folder may still hold the shards of an earlier upload, which no engine reads."""
    shards = indexes.get("model.safetensors.index.json", ())
    mistral = [name for name in sizes if re.fullmatch(r"consolidated[^/]*\.safetensors", name)]
    totals = (sum(sizes.get(name) or 0 for name in names) for names in (shards, mistral))
    return next(filter(None, totals), None)


def _full_layers(config: Mapping[str, Any]) -> int | None:
    """Each family of hybrid models has its own way to say which layers attend to everything."""
    for key in ("layer_types", "layers_block_type", "hybrid_override_pattern"):
        if isinstance(kinds := config.get(key), list | str):
            full = ("full_attention", "attention", "hybrid", "*")
            return sum(kind in full for kind in kinds) or None
    keys = ("full_attention_interval", "attn_layer_period", "sliding_window_pattern")
    period = _number(config, *keys)
    return _number(config, "num_hidden_layers") // period if period else None


def _other_repositories(config: Mapping[str, Any]) -> list[str]:
    """Transformers writes code that lies elsewhere as owner/name--module.Class."""
    code = re.findall(r'"([\w.-]+/[\w.-]+)--', json.dumps(config.get("auto_map")))
    towers = (str(config.get(key)) for key in ("audio_model_id", "text_model_id"))
    return sorted({*code, *(name for name in towers if re.fullmatch(r"[\w.-]+/[\w.-]+", name))})
