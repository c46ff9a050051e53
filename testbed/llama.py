"""conda-forge's `llama-server`, and a real chat model for it, which this module converts."""

import json
import os
import subprocess
import sys
from pathlib import Path

from testbed.models import MACHINE_ENV
from testbed.system import environment

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


def server():
    return environment("llama") / "bin/llama-server"


def model_file():
    """Call this before leaving the machine's own network."""
    if not (path := environment("llama") / "smol.gguf").exists():
        subprocess.run([sys.executable, "-m", __name__, path], env=MACHINE_ENV, check=True)
    return path


def stage(path, model):
    command = f"exec {server()} -m {path} -c 512 --port $RAY_SLOTS_PORT"
    return {"slot_type": "worker", "models": [model], "command": command, "ready_path": "/health"}


def _convert(path):
    import gguf
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    config, words, chat = (
        json.loads(Path(hf_hub_download(NAME, f"{each}.json")).read_text())
        for each in ("config", "tokenizer", "tokenizer_config")
    )
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(f"{path}.part", "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    vocabulary = sorted(words["model"]["vocab"], key=words["model"]["vocab"].get)
    special, kinds = {each["content"] for each in words["added_tokens"]}, gguf.TokenType
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(vocabulary)
    writer.add_token_types([kinds.CONTROL if t in special else kinds.NORMAL for t in vocabulary])
    writer.add_token_merges(
        [m if isinstance(m, str) else " ".join(m) for m in words["model"]["merges"]]
    )
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_chat_template(chat["chat_template"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in load_file(hf_hub_download(NAME, "model.safetensors")).items():
        if count := heads.get(name.split(".")[-2]):  # llama.cpp has a head's halves interleaved.
            tensor = tensor.unflatten(0, (count, 2, -1)).transpose(1, 2).flatten(0, 2)
        array = (tensor.float() if tensor.dim() == 1 else tensor.half()).numpy()
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    os.replace(f"{path}.part", path)


if __name__ == "__main__":
    _convert(sys.argv[1])
