"""Writes the doctor's two checkpoints, and prints JSON of what plain torch makes of them.

Arguments: the lifeline, and a folder. `plain` is a small Llama with random weights, and
`faulting` is the same with code of its own that fails on demand.
"""

import sys
from pathlib import Path

import orjson
import torch
import transformers

from engine_proc.doctor.checkpoints import add_faults, word_tokenizer
from engine_proc.process.lifeline import kernel_can_signal, tie

_SIZES = {
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 1024,
    "initializer_range": 0.1,
}


@torch.inference_mode()
def main(folder: Path) -> None:
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**_SIZES))
    model.save_pretrained(folder / "plain")
    word_tokenizer(model.config.vocab_size).save_pretrained(folder / "plain")
    add_faults(folder / "plain", folder / "faulting")
    prompt = torch.randint(model.config.vocab_size, (150,))
    logprobs = model(prompt[None]).logits[0, :-1].log_softmax(-1).gather(1, prompt[1:, None])
    facts = {
        "prompt": prompt.tolist(),
        "logprobs": logprobs[:, 0].tolist(),
        "kernel_can_signal": kernel_can_signal(),
    }
    print(orjson.dumps(facts).decode())


if __name__ == "__main__":
    tie(int(sys.argv[1]))
    main(Path(sys.argv[2]))
