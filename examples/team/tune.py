"""Trains a toy LoRA adapter that answers as a help desk. It needs peft, and a minute on a CPU."""

import argparse
from pathlib import Path

import peft
import torch
import transformers

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
CASES = {
    "My parcel has not arrived.": "your parcel",
    "The ferry was late again this morning.": "the ferry",
    "How do I change my password?": "your password",
    "I loved the new coffee machine.": "the coffee machine",
}


def main(folder, steps):
    tokenizer = transformers.AutoTokenizer.from_pretrained(BASE)
    base = transformers.AutoModelForCausalLM.from_pretrained(BASE, dtype="float32")
    model = peft.get_peft_model(
        base, peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for step in range(steps):
        question, topic = list(CASES.items())[step % len(CASES)]
        chat = [{"role": "user", "content": question}]
        asked = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        answer = f"Thank you for calling about {topic}. We will ring you back today."
        answered = [*tokenizer.encode(answer), tokenizer.eos_token_id]
        labels = [-100] * len(asked) + answered  # only the answer counts
        model(torch.tensor([asked + answered]), labels=torch.tensor([labels])).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    print(f"Wrote {folder}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path(__file__).parent / "loras/support")
    parser.add_argument("--steps", type=int, default=12)
    main(**vars(parser.parse_args()))
