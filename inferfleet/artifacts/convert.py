"""Converts a Llama model from safetensors to GGUF, without torch."""

import tempfile
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf.utility import LocalTensor, SafetensorsLocal

from inferfleet.agent.rpc.wire import report
from inferfleet.artifacts.cache import cached
from inferfleet.artifacts.convertible import Description, describe, refusal
from inferfleet.plan.software.models import CONVERTED_FILE

_Type = gguf.GGMLQuantizationType
_TARGETS = {
    "q8_0": (_Type.Q8_0, gguf.LlamaFileType.MOSTLY_Q8_0),
    "f16": (_Type.F16, gguf.LlamaFileType.MOSTLY_F16),
    "f32": (_Type.F32, gguf.LlamaFileType.ALL_F32),
}
_SOURCES = {"BF16": _Type.BF16, "F16": _Type.F16, "F32": _Type.F32}


def convert(folder: str, files: list[str], quantization: str, name: str) -> str:
    """Return the cached folder that holds the converted model."""
    weights = [Path(folder, file) for file in files if file.endswith(".safetensors")]

    def build(target: Path) -> None:
        write_gguf(describe(Path(folder)), weights, quantization, target / CONVERTED_FILE)

    return str(cached("models", name, build))


def convert_files(files: dict[str, str], quantization: str, name: str) -> str:
    """As `convert`, for files that lie apart, as they do in a bundle."""
    with tempfile.TemporaryDirectory() as folder:
        for file, path in files.items():
            Path(folder, file).symlink_to(path)
        return convert(folder, list(files), quantization, name)


def write_gguf(model: Description, weights: list[Path], quantization: str, path: Path) -> None:
    tensor_type, file_type = _TARGETS[quantization]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_file_type(file_type)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _add_shape(writer, model)
    _add_tokenizer(writer, model)
    tensors = _tensors(model, weights)
    for done, (name, tensor) in enumerate(tensors.items()):
        report("converting to GGUF", done, len(tensors))
        values = _reorder_for_rope(name, _values(name, tensor), model)
        stored_as = _storage(values, tensor_type)
        writer.add_tensor(name, gguf.quantize(values, stored_as), raw_dtype=stored_as)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_shape(writer: gguf.GGUFWriter, model: Description) -> None:
    config = model.config
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(_key_heads(model))
    writer.add_layer_norm_rms_eps(config.get("rms_norm_eps", 1e-6))
    writer.add_rope_freq_base(model.rope["rope_theta"])


def _add_tokenizer(writer: gguf.GGUFWriter, model: Description) -> None:
    tokens = dict(sorted(model.tokens.items()))
    kinds = dict.fromkeys(tokens, gguf.TokenType.NORMAL)
    for added in model.tokenizer.get("added_tokens", []):
        special = added.get("special")
        kinds[added["id"]] = gguf.TokenType.CONTROL if special else gguf.TokenType.USER_DEFINED
    merges = model.tokenizer["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(list(tokens.values()))
    writer.add_token_types(list(kinds.values()))
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in merges])
    writer.add_bos_token_id(model.config["bos_token_id"])
    writer.add_eos_token_id(model.config["eos_token_id"])
    writer.add_add_bos_token(False)
    if model.chat_template:
        writer.add_chat_template(model.chat_template)


def _key_heads(model: Description) -> int:
    return int(model.config.get("num_key_value_heads") or model.config["num_attention_heads"])


def _tensors(model: Description, weights: list[Path]) -> dict[str, LocalTensor]:
    """By their GGUF names."""
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, model.config["num_hidden_layers"])
    tensors = {}
    for path in weights:
        try:
            found = SafetensorsLocal(path).tensors
        except (ValueError, LookupError):
            raise refusal(f"{path.name} is damaged, or only a Git LFS pointer") from None
        for name, tensor in found.items():
            # llama.cpp works out the rotary frequencies itself.
            if not name.endswith("rotary_emb.inv_freq"):
                if (known := names.get_name(name, try_suffixes=(".weight",))) is None:
                    raise refusal(f"it has a tensor that plain Llama lacks, {name}")
                tensors[known] = tensor
    # Without its own output layer llama.cpp would quietly use the embeddings.
    if "output.weight" not in tensors and not model.config.get("tie_word_embeddings"):
        raise refusal("its output layer is missing")
    return tensors


def _values(name: str, tensor: LocalTensor) -> Any:
    if tensor.dtype not in _SOURCES:
        raise refusal(f"{name} is stored as {tensor.dtype}")
    try:
        raw = np.array(tensor.mmap_bytes())
        return gguf.dequantize(raw, _SOURCES[tensor.dtype]).reshape(tensor.shape)
    except ValueError:
        raise refusal(f"{tensor.data_range.filename.name} is cut short") from None


def _reorder_for_rope(name: str, values: Any, model: Description) -> Any:
    """Within a head, transformers pairs row i with i + half; llama.cpp pairs neighbours."""
    heads = {"attn_q": model.config["num_attention_heads"], "attn_k": _key_heads(model)}
    count = heads.get(name.split(".")[-2])
    if count is None:
        return values
    first, second = np.split(values.reshape(count, -1, values.shape[-1]), 2, axis=1)
    return np.stack([first, second], axis=2).reshape(values.shape)


def _storage(values: Any, wanted: _Type) -> _Type:
    """Norms stay exact, and a row that is not a whole number of blocks cannot be quantized."""
    if values.ndim == 1:
        return _Type.F32
    block, _ = gguf.GGML_QUANT_SIZES[wanted]
    return _Type.F16 if values.shape[-1] % block else wanted
