"""Puts images into a prompt, in the way that each family of vision models expects."""

import io
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache, partial
from hashlib import blake2b
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from transformers import AutoProcessor

from engine_proc.cache.sequence import Tile
from engine_proc.media.decoding import decode_image
from engine_proc.protocol import RequestError
from engine_proc.text.pieces import InPieces, finish
from engine_proc.text.tokenizing import tokenize
from engine_proc.weights.checkpoint import Checkpoint, refusing

_TILE_BY_TILE = ("idefics3", "smolvlm")
SPLICING_FAMILIES = (*_TILE_BY_TILE, "llava", "llava_next")
CROSS_ATTENDING_FAMILIES = ("mllama",)


@dataclass(frozen=True)
class TokenizedPrompt:
    """A prompt's token ids, and the means to encode its images later."""

    ids: list[int]
    tiles: list[Tile] = field(default_factory=list)
    image_inputs: Callable[[], dict[str, Tensor]] | None = None


class ImageEncoder(ABC):
    """Requests hold only their image files, which are decoded again when a step needs them."""

    def __init__(self, checkpoint: Checkpoint, model: Any) -> None:
        with refusing("the image processor"):
            self._processor = AutoProcessor.from_pretrained(checkpoint.folder, **checkpoint.options)
        self._model = model
        self._marker = str(self._processor.image_token)
        self.image_token: int = self._processor.tokenizer.convert_tokens_to_ids(self._marker)
        self.chat_template: str | None = self._processor.chat_template

    def tokenize(
        self, text: str, images: list[bytes], known: list[int] | None, context: int
    ) -> InPieces[TokenizedPrompt]:
        """`text` has one marker for each image. `known` is the prompt, if this is a resume.

        The prompt may be cut off once it is longer than `context`. Raises `RequestError`.
        """
        if not known and text.count(self._marker) != len(images):
            raise RequestError(
                f"The prompt has {text.count(self._marker)} places for {len(images)} images. "
                f"A message's text may not contain {self._marker}.",
                param="messages",
            )
        return (yield from self._tokenize(text, images, known, context))

    def warm_up(self) -> None:
        """Encodes the largest piece that one step may have to."""
        file = io.BytesIO()
        Image.new("RGB", (2048, 2048), "grey").save(file, "JPEG")
        for tile in finish(self.tokenize(self._marker, [file.getvalue()], None, 1 << 20)).tiles[:1]:
            tile.encode()

    @abstractmethod
    def _tokenize(
        self, text: str, images: list[bytes], known: list[int] | None, context: int
    ) -> InPieces[TokenizedPrompt]: ...

    def _process(self, text: str, *images: bytes) -> dict[str, Tensor]:
        return dict(
            self._processor(
                text=[text],
                images=[[decode_image(image) for image in images]],
                add_special_tokens=False,
                return_tensors="pt",
            )
        )


class SplicingImageEncoder(ImageEncoder):
    """The image's features replace the embeddings of its placeholder tokens."""

    def __init__(self, checkpoint: Checkpoint, model: Any) -> None:
        super().__init__(checkpoint, model)
        self._by_tile = checkpoint.config.model_type in _TILE_BY_TILE
        self._pixels = lru_cache(maxsize=2)(partial(self._process, self._marker))

    def _tokenize(
        self, text: str, images: list[bytes], known: list[int] | None, context: int
    ) -> InPieces[TokenizedPrompt]:
        tokenizer = self._processor.tokenizer
        pieces: list[tuple[bytes, int, int]] = []  # each tile's image, index and token count
        expansions = []
        for image in images:
            inputs = self._pixels(image)
            ids = inputs["input_ids"][0].tolist()
            count = inputs["pixel_values"].shape[1] if self._by_tile else 1
            pieces += [(image, i, ids.count(self.image_token) // count) for i in range(count)]
            expansions.append(tokenizer.decode(ids, clean_up_tokenization_spaces=False))
            if sum(tokens for _, _, tokens in pieces) > context:
                return TokenizedPrompt([self.image_token] * (context + 1))
            yield
        if not known:
            first, *rest = text.split(self._marker)
            text = first + "".join(a + b for a, b in zip(expansions, rest, strict=True))
        prompt = known or (yield from tokenize(tokenizer, text, context, truncate=False))
        if len(prompt) > context:  # it may have been cut off before its last image
            return TokenizedPrompt(prompt)
        places = [position for position, token in enumerate(prompt) if token == self.image_token]
        digests = {image: blake2b(image, digest_size=16).digest() for image in images}
        tiles = []
        for image, index, tokens in pieces:
            own, places = places[:tokens], places[tokens:]
            tiles.append(Tile(own, digests[image], partial(self._encode, image, index)))
        return TokenizedPrompt(prompt, tiles)

    def _encode(self, image: bytes, index: int) -> Tensor:
        inputs = {
            name: tensor[:, index : index + 1] if self._by_tile else tensor
            for name, tensor in self._pixels(image).items()
            if name in ("pixel_values", "pixel_attention_mask", "image_sizes")
        }
        inputs = {name: tensor.to(self._model.device) for name, tensor in inputs.items()}
        inputs["pixel_values"] = inputs["pixel_values"].to(self._model.dtype)
        features = self._model.get_image_features(**inputs, return_dict=True).pooler_output
        return torch.cat(list(features)).flatten(0, -2)


class CrossAttendingImageEncoder(ImageEncoder):
    """The model attends to its images from layers of its own, on the one-at-a-time path."""

    def _tokenize(
        self, text: str, images: list[bytes], known: list[int] | None, context: int
    ) -> InPieces[TokenizedPrompt]:
        def image_inputs() -> dict[str, Tensor]:
            inputs = self._process(text, *images)
            return {k: v for k, v in inputs.items() if k not in ("input_ids", "attention_mask")}

        if known:
            text = self._processor.tokenizer.decode(known, clean_up_tokenization_spaces=False)
        yield
        prompt = known or self._process(text, *images)["input_ids"][0].tolist()
        return TokenizedPrompt(prompt, image_inputs=image_inputs)
