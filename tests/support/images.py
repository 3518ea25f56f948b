"""Pictures for tests, and small vision models with random weights."""

import io
import json
import sys
from base64 import b64encode
from importlib import import_module
from importlib.util import find_spec

import torch
import transformers
from PIL import Image

from tests.support.families import FAMILIES, make_config, save_random
from tests.support.models import SIZES, byte_tokenizer, on_host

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


@on_host()
def make_vision_model(folder, family):
    """Returns the folder and the processor."""
    if family in FAMILIES:
        return _make_from_table(folder, family)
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
    return folder, processor


def _make_from_table(folder, name):
    model_type, tokenizer = FAMILIES[name].model_type, byte_tokenizer()
    names = (
        "image",
        "video",
        "audio",
        "boi",
        "eoi",
        "boa",
        "eoa",
        "vision_start",
        "vision_end",
        "break",
    )
    tokens = {f"{each}_token": f"<{each}>" for each in names}
    tokenizer = type(tokenizer)(
        tokenizer_object=tokenizer.backend_tokenizer, eos_token="<eos>", extra_special_tokens=tokens
    )
    tokenizer.pad_token = tokenizer.bos_token = "<eos>"
    ids = {f"{key}_id": tokenizer.convert_tokens_to_ids(token) for key, token in tokens.items()}
    marker, options = "<image>", {}
    if model_type.startswith("qwen"):
        images = transformers.Qwen2VLImageProcessorPil(patch_size=4, min_pixels=64, max_pixels=3000)
        marker = "<vision_start><image><vision_end>"
    elif model_type == "gemma3":
        images = transformers.Gemma3ImageProcessorPil(size={"height": 48, "width": 48})
        marker, options = "<boi>", {"image_seq_length": 36}
    elif model_type == "gemma4":
        images = transformers.Gemma4ImageProcessorPil(max_soft_tokens=70)
    else:
        images = transformers.PixtralImageProcessorPil(size={"longest_edge": 64}, patch_size=4)
        options = {"patch_size": 4, "spatial_merge_size": 2, "image_token": "<image>"}
        options |= {"image_break_token": "<break>", "image_end_token": "<eoi>"}
    config = make_config(name)
    for key, value in ids.items():
        if hasattr(config, key):
            setattr(config, key, value)
    save_random(folder, config)

    # The processors of video and audio need libraries that the tests do not have.
    own_class = (
        _pixtral() if model_type == "mistral3" else transformers.PROCESSOR_MAPPING[type(config)]
    )
    lenient = type(
        own_class.__name__, (own_class,), {"check_argument_for_proper_class": lambda *_: None}
    )
    parts = dict.fromkeys(own_class.get_attributes()) | {
        "image_processor": images,
        "tokenizer": tokenizer,
    }
    tokenizer.chat_template = _TEMPLATE.replace("MARKER", marker)
    processor = lenient(**parts, **options, chat_template=tokenizer.chat_template)
    images.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    (folder / "processor_config.json").write_text(json.dumps(options))
    return folder, processor


def _pixtral():
    """transformers' processor takes only one function from the module that needs torchvision."""
    package = "transformers.models.pixtral"
    without_torchvision = import_module(f"{package}.image_processing_pil_pixtral")
    if not find_spec("torchvision"):
        sys.modules.setdefault(f"{package}.image_processing_pixtral", without_torchvision)
    return import_module(f"{package}.processing_pixtral").PixtralProcessor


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
