"""Pictures for tests, and small vision models with random weights."""

import io
from base64 import b64encode

import torch
import transformers
from PIL import Image

from tests.support.models import SIZES, byte_tokenizer

_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{% for p in m.content %}"
    "{{ p.text if p.type == 'text' else 'MARKER' }}{% endfor %}\n{% endfor %}reply:"
)
_TOWER = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "image_size": 32}


def encoded(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def data_url(data):
    return "data:image/png;base64," + b64encode(data).decode()


def noise_image(width, height, seed=0):
    generator = torch.Generator().manual_seed(seed)
    pixels = torch.randint(256, (height, width, 3), generator=generator, dtype=torch.uint8)
    return Image.fromarray(pixels.numpy())


def make_vision_model(folder, family):
    torch.manual_seed(0)
    marker = "<|image|>" if family == "mllama" else "<image>"
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens(
        {"extra_special_tokens": [marker], "pad_token": "<eos>", "bos_token": "<eos>"}
    )
    options = {"tokenizer": tokenizer, "chat_template": _TEMPLATE.replace("MARKER", marker)}
    processor, config = globals()[f"_{family}"](options, tokenizer.convert_tokens_to_ids(marker))
    model = transformers.AutoModelForImageTextToText.from_config(config)
    for name, parameter in model.named_parameters():  # at their first values, images hardly count
        if name.endswith("gate") or "projector" in name or "connector" in name:
            parameter.data += 0.5 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def _idefics3(options, image_token):
    sizes = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
    images = transformers.Idefics3ImageProcessorPil(**sizes)
    config = transformers.Idefics3Config(
        vision_config=_TOWER | {"num_attention_heads": 2, "patch_size": 4},
        text_config=SIZES | {"model_type": "llama", "vocab_size": 320},
        image_token_id=image_token,
        pad_token_id=None,
    )
    return transformers.Idefics3Processor(images, image_seq_len=16, **options), config


def _llava_next(options, image_token):
    grid = {"image_grid_pinpoints": [[32, 64], [64, 32], [64, 64]]}
    images = transformers.LlavaNextImageProcessorPil(
        size={"shortest_edge": 32}, crop_size=32, **grid
    )
    config = transformers.LlavaNextConfig(
        vision_config=_TOWER
        | {"model_type": "clip_vision_model", "num_attention_heads": 2, "patch_size": 8},
        text_config=SIZES | {"model_type": "mistral", "vocab_size": 260},
        image_token_index=image_token,
        **grid,
    )
    features = {
        "patch_size": 8,
        "vision_feature_select_strategy": "default",
        "num_additional_image_tokens": 1,
    }
    return transformers.LlavaNextProcessor(images, **features, **options), config


def _mllama(options, image_token):
    images = transformers.MllamaImageProcessorPil(size={"height": 32, "width": 32})
    tower = {
        "attention_heads": 2,
        "patch_size": 8,
        "num_global_layers": 1,
        "intermediate_layers_indices": [0],
        "vision_output_dim": 32,
    }
    config = transformers.MllamaConfig(
        vision_config=_TOWER | tower,
        text_config=SIZES
        | {"cross_attention_layers": [1], "num_hidden_layers": 3, "pad_token_id": 256},
        image_token_index=image_token,
    )
    return transformers.MllamaProcessor(images, **options), config
