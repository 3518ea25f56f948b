"""Writes a checkpoint with random weights, in the shape of a hybrid or of a mixture of experts.

Both have SmolLM2's tokenizer, so that any server can load them. Give the folder to
`benchmarks.throughput` as its `--model`.
"""

import argparse

import torch
import transformers

from benchmarks.harness import SMOL

COMMON = {"hidden_size": 1024, "num_hidden_layers": 24, "max_position_embeddings": 4096}
COMMON |= {"tie_word_embeddings": True, "eos_token_id": 2}
SHAPES = {
    # Qwen3.5-0.8B's: three of every four layers are gated DeltaNet.
    "hybrid": {"model_type": "qwen3_5_text", "vocab_size": 248320, "intermediate_size": 3584}
    | {"num_attention_heads": 8, "num_key_value_heads": 2, "linear_num_value_heads": 16},
    # The layers of Granite 3.0 1B-A400M, 16 of its 24, in Qwen3's form: 8 of 32 experts.
    "experts": {"model_type": "qwen3_moe", "vocab_size": 49152, "num_hidden_layers": 16}
    | {"num_attention_heads": 16, "num_key_value_heads": 8, "norm_topk_prob": True}
    | {"num_experts": 32, "num_experts_per_tok": 8, "moe_intermediate_size": 512},
}


def main(shape, folder):
    config = transformers.AutoConfig.for_model(**COMMON | SHAPES[shape])
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    # Only tokens of whole characters get a score: llama.cpp fails on text that is not UTF-8.
    texts = tokenizer.batch_decode([[token] for token in range(config.vocab_size)])
    unwanted = [token for token, text in enumerate(texts) if not (text and text.isascii())]
    model.get_output_embeddings().weight.data[unwanted] = 0
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("folder")
    main(**vars(parser.parse_args()))
