"""Chooses each sequence's next token from its logits."""

from hashlib import blake2b

import torch
from torch import Tensor

from bulkhead_kernels.reference import Kernels
from engine_proc.batching.sequence import Sequence
from engine_proc.protocol import Candidate, Logprob
from engine_proc.text.vocabulary import Vocabulary

_GREEDY_BELOW = 1e-5
_LOWEST_LOGPROB = -9999.0  # JSON has no infinity


class Sampler:
    def __init__(self, kernels: Kernels, vocabulary: Vocabulary) -> None:
        self._kernels = kernels
        self._vocabulary = vocabulary

    def sample(self, logits: Tensor, sequences: list[Sequence]) -> list[tuple[int, Logprob | None]]:
        """One row of `logits` for each sequence. Raises if the model gave NaN or infinity."""
        raw = {  # logprobs are the model's own, before penalties and temperature
            row: logits[row].clone()
            for row, sequence in enumerate(sequences)
            if sequence.sampling.logprobs is not None
        }
        for row, sequence in enumerate(sequences):
            _adjust(logits, row, sequence)
        settings = torch.tensor([_settings(s) for s in sequences], dtype=torch.float32)
        settings = settings.to(logits.device, non_blocking=True)
        tokens: list[int] = self._kernels.sample(logits, settings).tolist()  # the step's one sync
        if min(tokens) < 0:
            raise FloatingPointError("the model's logits are not finite")
        return [
            (token, self.score(raw[row][None], [token], sequences[row])[0] if row in raw else None)
            for row, token in enumerate(tokens)
        ]

    def score(self, logits: Tensor, tokens: list[int], sequence: Sequence) -> list[Logprob]:
        """The logprob of each of `tokens` under its row of `logits`, with the best others."""
        logprobs = logits.log_softmax(-1).nan_to_num_(_LOWEST_LOGPROB, neginf=_LOWEST_LOGPROB)
        own = logprobs[range(len(tokens)), tokens].tolist()
        top = logprobs.topk(min(sequence.sampling.logprobs or 0, logits.shape[1]))
        return [
            Logprob(self._candidate(token, logprob), list(map(self._candidate, ids, values)))
            for token, logprob, ids, values in zip(
                tokens, own, top.indices.tolist(), top.values.tolist(), strict=True
            )
        ]

    def _candidate(self, token: int, logprob: float) -> Candidate:
        return Candidate(*self._vocabulary.spell(token), logprob)


def noise(seed: int, choice: int, position: int) -> float:
    """Uniform in [0, 1). A function, not a generator, so that a crash has no state to lose."""
    digest = blake2b(b"%d %d %d" % (seed, choice, position), digest_size=3).digest()
    return int.from_bytes(digest) / (1 << 24)


def _settings(sequence: Sequence) -> tuple[float, ...]:
    sampling = sequence.sampling
    temperature = sampling.temperature or 0.0
    return (
        temperature if temperature >= _GREEDY_BELOW else 0.0,
        sampling.top_k or 0,
        sampling.top_p or 0.0,
        sampling.min_p or 0.0,
        noise(sequence.seed, sequence.choice, sequence.generated),
    )


def _adjust(logits: Tensor, row: int, sequence: Sequence) -> None:
    """Applies penalties, biases, `min_tokens` and the grammar in place."""
    sampling = sequence.sampling
    if (penalty := sampling.repetition_penalty or 1) != 1:
        seen = torch.tensor(sequence.tokens, device=logits.device)
        seen = seen[seen < logits.shape[1]]  # an image's placeholder may have no logit
        values = logits[row, seen]
        logits[row, seen] = torch.where(values > 0, values / penalty, values * penalty)
    if sequence.generated and (sampling.presence_penalty or sampling.frequency_penalty):
        generated = torch.tensor(sequence.tokens[sequence.prompt_length :], device=logits.device)
        seen, counts = generated.unique(return_counts=True)
        logits[row, seen] -= counts * sampling.frequency_penalty + sampling.presence_penalty
    if sampling.logit_bias:
        ids, biases = zip(*sampling.logit_bias, strict=True)
        logits[row, list(ids)] += logits.new_tensor(biases)
    # Both bans are finite, so that a token can be chosen even if they leave none.
    if (writer := sequence.writer) and not writer.may_stop and writer.stop_ids:
        logits[row, list(writer.stop_ids)] -= 1e9
    if writer and writer.grammar is not None:
        allowed = torch.frombuffer(
            bytearray(writer.grammar.compute_logit_bias()), dtype=torch.uint8
        )
        logits[row].masked_fill_(allowed.to(logits.device) == 0, -1e30)
