"""The published dimensions of some models, and the bytes of their 16-bit weights."""

import json


def config(heads, kv_heads, layers, hidden, context, **more):
    return {
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "max_position_embeddings": context,
        **more,
    }


ERNIE_21B = (config(20, 4, 28, 2560, 131072), 44e9)
ERNIE_300B = (config(64, 8, 54, 8192, 131072), 601e9)
LLAMA_70B = (config(64, 8, 80, 8192, 4096), 138e9)
LLAMA_8B = (config(32, 8, 32, 4096, 131072), 16e9)


def write_model(folder, model):
    """Its weights are a sparse file, which takes no room."""
    (folder / "mtp").mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(model[0]))
    (folder / "mtp/model.safetensors").write_bytes(b"draft")
    with (folder / "model.safetensors").open("wb") as weights:
        weights.truncate(int(model[1]))
