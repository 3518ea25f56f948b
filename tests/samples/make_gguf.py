"""Writes the files in gguf/, with llama.cpp's own converter: a tiny random model of each kind.

    python -m tests.samples.make_gguf LLAMA_CPP_FOLDER [NAME ...]

Matrices hold only -c, 0 and c, which Q8_0 stores exactly. So each file must give the logprobs that
transformers gives for the checkpoint that it was made from. These are in gguf/expected.json.
"""

import json
import lzma
import sys
import tempfile
from pathlib import Path

import torch
import transformers

from tests.support.models import byte_tokenizer, edit_json, expected_logprobs

FOLDER = Path(__file__).with_name("gguf")
PROMPT = [(7 * index * index + 3) % 256 for index in range(40)]
SLIDING, FULL = "sliding_attention", "full_attention"


def rope(kind="default", **more):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **more}}


SMALL = {"vocab_size": 258, "hidden_size": 32, "num_hidden_layers": 2, "pad_token_id": None}
SMALL |= {"bos_token_id": 256, "eos_token_id": 256}
HEADS = SMALL | {"num_attention_heads": 4}
BASE = HEADS | {"num_key_value_heads": 2, "intermediate_size": 64, "max_position_embeddings": 256}
WIDE = BASE | {"head_dim": 16}
YARN = rope("yarn", factor=4.0, original_max_position_embeddings=64)
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 32}
QWEN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
GEMMA = WIDE | {"sliding_window": 8, "query_pre_attn_scalar": 16}
GEMMA4 = WIDE | {"sliding_window": 8, "global_head_dim": 32, "final_logit_softcapping": 3.0}
GEMMA4 |= {"vocab_size_per_layer_input": 258, "layer_types": [SLIDING, FULL]}
QWEN35 = WIDE | {"layer_types": ["linear_attention", FULL], "full_attention_interval": 2}
QWEN35 |= {"linear_key_head_dim": 8, "linear_value_head_dim": 16, "linear_num_key_heads": 2}
QWEN35 |= {"linear_num_value_heads": 6}
QWEN35 |= rope(partial_rotary_factor=0.5, mrope_section=[2, 1, 1], mrope_interleaved=True)
LLAMA3 = rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0)
LLAMA3["rope_parameters"] |= {"original_max_position_embeddings": 32}
LONG = rope("longrope", short_factor=[1.0, 1.5, 2.0], long_factor=[2.0, 4.0, 8.0])
LONG["rope_parameters"] |= {"partial_rotary_factor": 0.75, "original_max_position_embeddings": 64}

MODELS = {
    "llama": ("llama", BASE | rope() | {"tie_word_embeddings": True}),
    "llama3": ("llama", WIDE | LLAMA3 | {"attention_bias": True}),
    "mixtral": ("mixtral", BASE | EXPERTS | rope("linear", factor=2.0)),
    "qwen2": ("qwen2", BASE | YARN),
    "qwen2moe": ("qwen2_moe", BASE | QWEN_EXPERTS | {"shared_expert_intermediate_size": 64}),
    "qwen3": ("qwen3", WIDE | rope()),
    "qwen3moe": ("qwen3_moe", WIDE | QWEN_EXPERTS | {"norm_topk_prob": True}),
    "qwen35": ("qwen3_5_text", QWEN35),
    "qwen35moe": (
        "qwen3_5_moe_text",
        QWEN35 | QWEN_EXPERTS | {"shared_expert_intermediate_size": 32},
    ),
    "gpt-oss": ("gpt_oss", WIDE | EXPERTS | {"sliding_window": 8, "intermediate_size": 64}),
    "lfm2": ("lfm2", BASE | {"layer_types": ["conv", FULL], "block_auto_adjust_ff_dim": False}),
    "phi3": ("phi3", BASE | LONG | {"original_max_position_embeddings": 64, "sliding_window": 16}),
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    "gemma3": (
        "gemma3_text",
        GEMMA | {"num_hidden_layers": 6, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    ),
    "gemma4": (
        "gemma4_text",
        GEMMA4
        | {"num_hidden_layers": 4, "layer_types": [SLIDING, FULL] * 2, "num_kv_shared_layers": 2}
        | {"hidden_size_per_layer_input": 32, "use_double_wide_mlp": True},
    ),
    "gemma4-experts": (
        "gemma4_text",
        GEMMA4
        | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "enable_moe_block": True}
        | {"num_global_key_value_heads": 1, "num_experts": 4, "top_k_experts": 2}
        | {"moe_intermediate_size": 32},
    ),
    "minimax-m2": (
        "minimax_m2",
        WIDE | EXPERTS | {"rotary_dim": 8} | rope(partial_rotary_factor=0.5),
    ),
    "falcon": ("falcon", HEADS | {"tie_word_embeddings": False, "num_kv_heads": 1}),
    "falcon-40b": ("falcon", HEADS | {"new_decoder_architecture": True, "num_kv_heads": 2}),
    "bloom": ("bloom", HEADS),
    "gpt2": ("gpt2", HEADS | {"n_positions": 64, "n_ctx": 64}),
    "stablelm": ("stablelm", BASE | {"use_qkv_bias": True, "partial_rotary_factor": 0.5}),
    "starcoder2": ("starcoder2", BASE),
    "nemotron": ("nemotron", BASE | {"head_dim": 8, "norm_eps": 0.01}),
    "mamba": ("mamba", SMALL | {"state_size": 4}),
    "falcon-mamba": ("falcon_mamba", SMALL | {"state_size": 4}),
}


def make_source(folder, model_type, options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **json.loads(json.dumps(options)))
    model = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation="eager"
    ).eval()
    for name, tensor in model.state_dict().items():
        if tensor.ndim > 1 and "A_log" not in name:
            tensor.copy_(torch.randint(-1, 2, tensor.shape) * 127 / 512)
        else:
            tensor += torch.randint(-4, 5, tensor.shape) / 16
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    # The converter reads some settings where published configs have them.
    stated = getattr(config, "rope_parameters", None) or {}
    older = {
        key: stated[key]
        for key in ("partial_rotary_factor", "original_max_position_embeddings")
        if key in stated
    }
    older |= {"rope_scaling": stated} if stated.get("rope_type") == "longrope" else {}
    older |= {"block_ff_dim": 64} if model_type == "lfm2" else {}
    edit_json(
        folder / "config.json",
        **older | {k: v for k, v in options.items() if k.startswith(("global", "num_global"))},
    )
    return expected_logprobs(model, PROMPT).tolist()


def set_vocabulary(converter):
    writer, tokenizer = converter.gguf_writer, byte_tokenizer()
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(range(258)))
    writer.add_token_types([1] * 256 + [3] * 2)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_chat_template(tokenizer.chat_template)


def main(llama_cpp, *names):
    sys.path[:0] = [llama_cpp, f"{llama_cpp}/gguf-py"]
    import conversion
    import gguf

    index = FOLDER / "expected.json"
    expected = json.loads(index.read_text())["logprobs"] if names else {}
    for name in names or MODELS:
        with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
            folder, out = Path(scratch), Path(scratch, "model.gguf")
            expected[name] = [round(each, 5) for each in make_source(folder, *MODELS[name])]
            stated = json.loads((folder / "config.json").read_text())
            kind = conversion.get_model_class(*stated["architectures"])
            kind.set_vocab, kind.no_mtp = set_vocabulary, True
            kind(
                folder,
                gguf.LlamaFileType.MOSTLY_Q8_0,
                out,
                eager=True,
                hparams=stated,
                model_name=name,
            ).write()
            (FOLDER / f"{name}.gguf.xz").write_bytes(lzma.compress(out.read_bytes()))
        index.write_text(json.dumps({"prompt": PROMPT, "logprobs": expected}) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
