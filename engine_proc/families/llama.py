"""The families that have Llama's layers, which the fused runner computes by itself."""

from engine_proc.families.base import Family, family


@family("llama")
class Llama(Family):
    def fused_windows(self) -> list[int]:
        return [0 for _ in range(self.config.num_hidden_layers)]


@family("mistral")
class Mistral(Family):
    def fused_windows(self) -> list[int]:
        return [self.config.sliding_window or 0 for _ in range(self.config.num_hidden_layers)]


@family("qwen2")
class Qwen2(Family):
    def fused_windows(self) -> list[int]:
        window = self.config.sliding_window or 0
        return [window if kind == "sliding_attention" else 0 for kind in self.config.layer_types]


@family("qwen3")
class Qwen3(Qwen2):
    matryoshka = True
