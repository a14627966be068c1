"""The converter, on a model of one tiny layer."""

import json

import gguf
import numpy as np
import pytest

from inferfleet.artifacts.convert import write_gguf
from inferfleet.artifacts.convertible import describe
from inferfleet.errors import Failure

CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": 32,
    "intermediate_size": 40,
    "max_position_embeddings": 64,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "num_hidden_layers": 1,
    "vocab_size": 4,
    "bos_token_id": 3,
    "eos_token_id": 3,
    "tie_word_embeddings": True,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500},
}
SPLITS = [
    {"type": "Digits", "individual_digits": True},
    {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True},
]
TOKENIZER = {
    "pre_tokenizer": {"type": "Sequence", "pretokenizers": SPLITS},
    "added_tokens": [{"id": 3, "content": "<end>", "special": True}],
    "model": {"type": "BPE", "vocab": {"ab": 2, "a": 0, "b": 1}, "merges": [["a", "b"]]},
}
SHAPES = {
    "model.embed_tokens.weight": (4, 32),
    "model.layers.0.self_attn.k_proj.weight": (8, 32),
    "model.layers.0.mlp.down_proj.weight": (32, 40),
    "model.norm.weight": (32,),
}


def convert(folder, config=None, tokenizer=None, shapes=SHAPES, quantization="f32", cut=0):
    """Every row of every tensor holds its own number, as bfloat16."""
    (folder / "config.json").write_text(json.dumps(CONFIG | (config or {})))
    (folder / "tokenizer.json").write_text(json.dumps(TOKENIZER | (tokenizer or {})))
    index, data = {}, b""
    for name, shape in shapes.items():
        raw = (np.indices(shape)[0].astype("<f4").view("<u4") >> 16).astype("<u2").tobytes()
        offsets = [len(data), len(data) + len(raw)]
        index[name], data = {"dtype": "BF16", "shape": shape, "data_offsets": offsets}, data + raw
    header = json.dumps(index).encode()
    weights = folder / "model.safetensors"
    weights.write_bytes(len(header).to_bytes(8, "little") + header + data[: len(data) - cut])
    write_gguf(describe(folder), [weights], quantization, folder / "out.gguf")
    return gguf.GGUFReader(folder / "out.gguf")


def test_rows_are_paired_for_rope_and_the_vocabulary_is_in_order(tmp_path):
    converted = convert(tmp_path)

    tensors = {tensor.name: tensor.data for tensor in converted.tensors}
    assert tensors["blk.0.attn_k.weight"][:, 0].tolist() == [0, 2, 1, 3, 4, 6, 5, 7]
    assert tensors["token_embd.weight"][:, 0].tolist() == [0, 1, 2, 3]
    assert converted.fields["tokenizer.ggml.tokens"].contents() == ["a", "b", "ab", "<end>"]
    assert converted.fields["tokenizer.ggml.merges"].contents() == ["a b"]
    assert converted.fields["llama.rope.freq_base"].contents() == 500


def test_only_whole_blocks_are_quantized(tmp_path):
    converted = convert(tmp_path, quantization="q8_0")

    assert {tensor.name: tensor.tensor_type.name for tensor in converted.tensors} == {
        "token_embd.weight": "Q8_0",
        "blk.0.attn_k.weight": "Q8_0",
        "blk.0.ffn_down.weight": "F16",
        "output_norm.weight": "F32",
    }


@pytest.mark.parametrize(
    ("difference", "reason"),
    [
        ({"config": {"architectures": ["Qwen2ForCausalLM"]}}, "architecture is Qwen2ForCausalLM"),
        ({"config": {"rope_scaling": {"rope_type": "llama3"}}}, "sets rope_scaling"),
        ({"config": {"rope_parameters": {"rope_type": "yarn"}}}, "yarn rope scaling"),
        ({"config": {"head_dim": 128}}, "sets head_dim to 128"),
        ({"config": {"eos_token_id": [2, 3]}}, "eos_token_id is not one whole number"),
        ({"config": {"vocab_size": 8}}, "disagree on the vocabulary"),
        ({"config": {"tie_word_embeddings": False}}, "output layer is missing"),
        ({"tokenizer": {"pre_tokenizer": SPLITS[1]}}, "splits or normalizes text differently"),
        ({"tokenizer": {"normalizer": {"type": "NFC"}}}, "splits or normalizes text differently"),
        ({"tokenizer": {"post_processor": {"type": "TemplateProcessing"}}}, "adds tokens"),
        ({"tokenizer": {"model": {"type": "Unigram"}}}, "not plain byte-level BPE"),
        ({"shapes": {"model.layers.0.self_attn.q_proj.bias": (32,)}}, "q_proj.bias"),
        ({"cut": 2}, "model.safetensors is cut short"),
    ],
)
def test_what_is_not_known_to_convert_is_refused_with_advice(tmp_path, difference, reason):
    with pytest.raises(Failure, match=f"{reason}(.|\n)*convert_hf_to_gguf.py"):
        convert(tmp_path, **difference)
