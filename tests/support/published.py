"""Checkpoints with the published shapes of the models that `bulkhead init` proposes.

They have no weights, only the headers that a dry run reads, and a stand-in for the tokenizer.
"""

import torch
import transformers

from tests.support.images import make_vision_model

_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
_TEXT = (*_SIZES, "num_key_value_heads", "linear_num_value_heads")
_TOWER = ("hidden_size", "intermediate_size", "depth", "num_heads")
_QWEN35 = {  # the sizes of the language model, those of the tower, and whether the head is tied
    "Qwen/Qwen3.5-0.8B": ((1024, 3584, 24, 8, 2, 16), (768, 3072, 12, 12), True),
    "Qwen/Qwen3.5-2B": ((2048, 6144, 24, 8, 2, 16), (1024, 4096, 24, 16), True),
    "Qwen/Qwen3.5-4B": ((2560, 9216, 32, 16, 4, 32), (1024, 4096, 24, 16), True),
    "Qwen/Qwen3.5-9B": ((4096, 12288, 32, 16, 4, 32), (1152, 4304, 27, 16), False),
    "Qwen/Qwen3.8-27B": ((5120, 17408, 64, 24, 4, 48), (1152, 4304, 27, 16), False),
}
_EMBEDDING = "Qwen/Qwen3-Embedding-0.6B"
SHAPED = (*_QWEN35, _EMBEDDING)


def write_shape(folder, name):
    """Writes all files but the weights, and returns the headers of those."""
    make_vision_model(folder, "qwen3_5")
    for path in folder.glob("*.safetensors"):
        path.unlink()
    if name == _EMBEDDING:
        sizes = dict(zip(_SIZES, (1024, 3072, 28, 16), strict=True))
        config = transformers.Qwen3Config(**sizes, num_key_value_heads=8, vocab_size=151669)
        own_class = transformers.Qwen3Model
    else:
        config, own_class = _qwen35(folder, name), transformers.Qwen3_5ForConditionalGeneration
    config.architectures = [own_class.__name__]
    config.save_pretrained(folder)
    with torch.device("meta"):
        weights = own_class(config).named_parameters()
    return {key: ("BF16", list(weight.shape)) for key, weight in weights}


def _qwen35(folder, name):
    text, tower, is_tied = _QWEN35[name]
    images = {"size": {"shortest_edge": 1 << 16, "longest_edge": 1 << 24}, "patch_size": 16}
    transformers.Qwen2VLImageProcessorPil(**images).save_pretrained(folder)
    small = transformers.AutoConfig.from_pretrained(folder).to_dict()
    return transformers.Qwen3_5Config(
        text_config=dict(zip(_TEXT, text, strict=True)) | {"max_position_embeddings": 1 << 18},
        vision_config=dict(zip(_TOWER, tower, strict=True)) | {"out_hidden_size": text[0]},
        tie_word_embeddings=is_tied,
        **{key: value for key, value in small.items() if key.endswith("_token_id")},
    )
