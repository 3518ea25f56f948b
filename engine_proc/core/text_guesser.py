"""Guesses that a text goes on as it did the last time that it ended in the same tokens."""

import sys
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import count, cycle, islice, takewhile

from engine_proc.cache.sequence import Sequence
from engine_proc.core.speculation import HitRate

_LENGTHS = (2, 3, 4, 6, 10, 20)  # of the matches that are looked for
_PRIORS = (0.25, 0.4, 0.55, 0.7, 0.82, 0.92)  # the chance that a match of that length goes on
_SEARCHED_TOKENS = 1 << 16


class _History:
    """Holds a sequence's tokens as the characters of a string, which Python searches quickly."""

    def __init__(self) -> None:
        self._text = ""
        self._seen = 0
        self._source = 0  # where the tokens after the longest match begin
        self._length = 0  # of that match
        self._rates = [HitRate(prior) for prior in _PRIORS]

    def follow(self, sequence: Sequence) -> None:
        """Learns whether the last match went on, even if it was not used, and finds the next."""
        known = len(sequence.tokens) - (sequence.tokens[-1] < 0)
        if known == self._seen:
            return
        new = sequence.tokens[max(self._seen, known - _SEARCHED_TOKENS) : known]
        for rate, guess, token in zip(self.rates(), self.continuation(), new, strict=False):
            rate.observe(guess == token)
            if guess != token:
                break
        self._seen = known
        self._text += "".join([chr(token % sys.maxunicode) for token in new])
        self._text = text = self._text[-_SEARCHED_TOKENS:]
        self._source, self._length = len(text) - 1, 0
        for length in _LENGTHS:  # a longer match ends no later than a shorter one
            if (start := text.rfind(text[-length:], 0, self._source)) < 0:
                break
            self._source, self._length = start + length, length

    def rates(self) -> Iterator[HitRate]:
        """A match grows by one token with each guess that is right."""
        lengths = count(self._length) if self._length else ()
        return (self._rates[bisect_right(_LENGTHS, length) - 1] for length in lengths)

    def continuation(self) -> Iterator[int]:
        """A match that runs into the end of the text predicts a repetition."""
        return map(ord, cycle(self._text[self._source : self._source + _LENGTHS[-1]]))


class TextGuesser:
    def __init__(self, vocab_size: int) -> None:
        self._vocab_size = vocab_size

    def chances(self, sequences: list[Sequence]) -> list[Iterable[float]]:
        for sequence in sequences:
            sequence.guessing = sequence.guessing or _History()
            sequence.guessing.follow(sequence)
        return [(rate.chance for rate in each.guessing.rates()) for each in sequences]

    def guess(self, counts: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        """Stops at an image's placeholder, if the model has no logit for it."""
        return {
            sequence: [
                *takewhile(self._vocab_size.__gt__, islice(sequence.guessing.continuation(), most))
            ]
            for sequence, most in counts.items()
        }
