"""Parts of made-up checkpoints, for the doctor and for benchmarks."""

import shutil
from pathlib import Path
from typing import Any

import orjson
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers


def word_tokenizer(size: int) -> Any:
    """Token n is the word `wn`."""
    tokenizer = Tokenizer(models.WordLevel({f"w{index}": index for index in range(size)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer)


def add_faults(llama: Path, folder: Path) -> None:
    """Makes `folder` a checkpoint with the weights of `llama`, and `modeling_faulting`'s code."""
    folder.mkdir()
    shutil.copy(Path(__file__).with_name("modeling_faulting.py"), folder)
    config = orjson.loads((llama / "config.json").read_bytes())
    config["auto_map"] = {"AutoModelForCausalLM": "modeling_faulting.FaultingForCausalLM"}
    (folder / "config.json").write_bytes(orjson.dumps(config))
    for path in llama.iterdir():
        if path.name != "config.json":
            (folder / path.name).symlink_to(path.absolute())
