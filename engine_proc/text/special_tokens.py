"""Puts a tokenizer's special tokens around the ids of one text, or of a pair of texts."""

from itertools import groupby
from typing import Any


class SpecialTokens:
    """A fast tokenizer adds them only to text, so its layout is learned from one sample."""

    def __init__(self, tokenizer: Any, texts: int) -> None:
        self._tokenizer = tokenizer
        self.count: int = tokenizer.num_special_tokens_to_add(pair=texts == 2)
        self._runs: list[tuple[int | None, list[int], list[int]]] = []  # text index, ids, types
        if tokenizer.is_fast:
            (sample,) = tokenizer(*["a"] * texts).encodings
            # The index is counted here, because not every post-processor reports `sequence_ids`.
            lengths = len(tokenizer("a", add_special_tokens=False)["input_ids"])
            indices = iter([index for index in range(texts) for _ in range(lengths)])
            owners = [None if added else next(indices) for added in sample.special_tokens_mask]
            tokens = zip(owners, sample.ids, sample.type_ids, strict=True)
            for owner, run in groupby(tokens, key=lambda token: token[0]):
                _, ids, types = map(list, zip(*run, strict=True))
                self._runs.append((owner, ids, types))

    def add(self, *texts: list[int]) -> tuple[list[int], list[int]]:
        """Returns the ids and the token types."""
        if not self._tokenizer.is_fast:
            joined = self._tokenizer.prepare_for_model(
                *texts, return_token_type_ids=True, verbose=False
            )
            return joined["input_ids"], joined["token_type_ids"]
        ids: list[int] = []
        types: list[int] = []
        for owner, run_ids, run_types in self._runs:
            ids += run_ids if owner is None else texts[owner]
            types += run_types if owner is None else run_types[:1] * len(texts[owner])
        return ids, types
