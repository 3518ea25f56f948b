"""Gemma 3 and 4, in which the tokens of an image see one another."""

from engine_proc.families.base import Family, family


@family("gemma3")
class Gemma3(Family):
    image_inputs = frozenset()

    def sees_images(self, window: int) -> bool:
        return True


@family("gemma4")
class Gemma4(Family):
    image_inputs = frozenset({"per_layer_inputs"})  # made from the token ids, in every step

    def sees_images(self, window: int) -> bool:
        return window > 0 and self.text_config.use_bidirectional_attention == "vision"


@family("gemma3_text", "embedding_gemma2")
class EmbeddingGemma(Family):
    matryoshka = True
