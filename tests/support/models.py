"""Small checkpoints with random weights, and a tokenizer with one token for each byte."""

import contextlib
import itertools
import json
import shutil
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch.utils._python_dispatch import _disable_current_modes

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "distilbert/distilgpt2"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
VISION = "HuggingFaceTB/SmolVLM-256M-Instruct"

EOS = 256
SIZES = {
    "vocab_size": 258,
    "hidden_size": 40,
    "intermediate_size": 72,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 8192,
    "initializer_range": 0.2,
    "bos_token_id": EOS,
    "eos_token_id": EOS,
    "pad_token_id": None,
}
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"


@contextlib.contextmanager
def on_host():
    """Leaves the simulated GPU for work that needs none, because it slows every torch call."""
    with contextlib.ExitStack() as modes:
        if torch.overrides._len_torch_function_stack():
            modes.enter_context(torch.overrides._pop_mode_temporarily())
            modes.enter_context(_disable_current_modes())
        yield


def byte_tokenizer():
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: i for i, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<eos>", "<poison>"])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<eos>", chat_template=TEMPLATE
    )


@on_host()
def make_model(folder, family="llama", *, seed=0, dtype=torch.float32, shard="1GB", **sizes):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(family, **SIZES | sizes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():  # ones and zeros would hide mistakes
        if "norm" in name or name.endswith("bias"):
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard)
    byte_tokenizer().save_pretrained(folder)
    return Path(folder)


@contextlib.contextmanager
def checkpoint_file(folder, config):
    """A bfloat16 checkpoint too large to build in memory.

    Yields its file, and its weights on the meta device in the order in which to write them. What
    is left unwritten is a hole, which reads as 0.
    """
    config.save_pretrained(folder)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    stored = (item for item in model.named_buffers() if item[0] in model.state_dict())
    weights = dict(model.named_parameters()) | dict(stored)
    header, end = {}, 0
    for name, weight in weights.items():
        offsets = [end, end := end + 2 * weight.numel()]
        header[name] = {"dtype": "BF16", "shape": list(weight.shape), "data_offsets": offsets}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        yield file, weights
        file.truncate(8 + len(text) + end)


@on_host()
def expected_logprobs(model, tokens):
    """Of each token but the first, by a transformers model."""
    with torch.inference_mode():
        logprobs = model(torch.tensor([tokens])).logits[0, :-1].log_softmax(-1)
    return logprobs[range(len(tokens) - 1), tokens[1:]]


def edit_json(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


class FaultyModel:
    """A `trust_remote_code` checkpoint; see `faulty/modeling_faulty.py` for its plans."""

    def __init__(self, folder, **plan):
        self.folder = make_model(folder)
        shutil.copy(Path(__file__).parent / "faulty/modeling_faulty.py", folder)
        edit_json(
            self.folder / "config.json",
            auto_map={"AutoModelForCausalLM": "modeling_faulty.FaultyForCausalLM"},
        )
        edit_json(
            self.folder / "tokenizer_config.json",
            auto_map={"AutoTokenizer": [None, "modeling_faulty.FaultyTokenizer"]},
            tokenizer_class="FaultyTokenizer",
        )
        self.plan(**plan)

    def plan(self, **plan):
        (self.folder / "next-plan").write_text(json.dumps(plan))
        (self.folder / "next-plan").replace(self.folder / "plan")

    def entry(self, **settings):
        return {"model": str(self.folder), "trust_remote_code": True, **settings}


def make_reciter(folder, pieces):
    """A Llama that answers any chat with `pieces`, a token each: its layers add nothing, and its
    head maps each token to the next."""
    tokenizer = byte_tokenizer()
    first = tokenizer.encode(":")[0]  # the template's last token
    spelt = [tokenizer.backend_tokenizer.pre_tokenizer.pre_tokenize_str(p) for p in pieces]
    backend = json.loads(tokenizer.backend_tokenizer.to_str())
    words = ["<eos>", "<poison>", *("".join(word for word, _ in each) for each in spelt)]
    backend["model"]["vocab"] |= {word: EOS + index for index, word in enumerate(words)}
    size = EOS + len(words)
    make_model(folder, vocab_size=size)
    (folder / "tokenizer.json").write_text(json.dumps(backend))
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    for name, parameter in model.named_parameters():
        parameter.data = torch.full_like(parameter, "norm" in name)
    chain = [first, *range(EOS + 2, size), EOS]
    for step, (token, following) in enumerate(itertools.pairwise(chain)):
        model.model.embed_tokens.weight.data[token, step] = 1
        model.lm_head.weight.data[following, step] = 10
    model.save_pretrained(folder)
    return folder
