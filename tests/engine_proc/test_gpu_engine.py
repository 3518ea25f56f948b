"""Graphs, and steps that overlap, give what the CPU's plain steps give."""

import random

import pytest
import torch
from transformers import AutoModelForCausalLM

from bulkhead_kernels.cuda.kernels import CudaKernels
from engine_proc.protocol import Generate, Rejected, Sampling, Scored, Stepped
from engine_proc.runners.fused import FusedRunner
from tests.support.engine import LocalModel
from tests.support.models import expected_logprobs, make_model

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_padded_buckets_give_the_cpus_tokens_as_batches_shrink(tmp_path, family):
    folder = make_model(tmp_path, family)
    prompts = [list(range(index, 30 + 9 * index)) for index in range(7)] + [[5] * 700]
    requests = [
        Generate(prompt, Sampling(temperature=1, max_tokens=70 - 8 * index, ignore_eos=True))
        for index, prompt in enumerate(prompts)
    ]
    ours, cpu = LocalModel(folder, device="cuda:0"), LocalModel(folder)
    assert ours.ready.notes == []
    for got, expected in zip(ours.run(requests)[0], cpu.run(requests)[0], strict=True):
        assert [delta.token for delta in got] == [delta.token for delta in expected]


def random_requests(chance):
    def one():
        sampling = Sampling(
            temperature=chance.choice([0, 1]),
            max_tokens=chance.choice([0, 1, 2, 20, 40]),
            stop_token_ids=chance.sample(range(256), 10),
            frequency_penalty=chance.choice([0, 1]),
            logprobs=chance.choice([None, 1]),
        )
        prompt = [9] * chance.choice([0, 32]) + chance.choices(range(256), k=chance.randint(1, 24))
        return Generate(prompt, sampling, n=chance.choice([1, 1, 2]), echo=chance.random() < 0.4)

    return [one() for _ in range(14)]


def run_with_aborts(model, requests, aborts):
    """Each request's tokens and scores. Nothing may be said of one that has been aborted."""
    results, gone, step = {ticket: ([], []) for ticket in range(len(requests))}, set(), 0
    for ticket, request in enumerate(requests):
        model.submit(ticket, request)
    while model.engine.has_work:
        for event in model.engine.step():
            assert not isinstance(event, Rejected)
            if isinstance(event, Scored):
                assert event.ticket not in gone
                results[event.ticket][1].extend(
                    e.chosen.logprob or 0 for e in event.prompt_logprobs
                )
            for delta in event.deltas if isinstance(event, Stepped) else ():
                assert delta.ticket not in gone
                own = (delta.choice, delta.index, delta.token, delta.finish_reason)
                results[delta.ticket][0].append(own)
        if (step := step + 1) in aborts:
            model.engine.abort(aborts[step])
            gone.add(aborts[step])
    assert model.engine.usage().cache_used == 0
    return {t: (sorted(own), scores) for t, (own, scores) in results.items() if t not in gone}


@pytest.mark.parametrize("seed", range(4))
def test_tokens_survive_preemption_aborts_and_out_of_memory_mid_step(tiny, seed, monkeypatch):
    chance = random.Random(seed)
    requests = random_requests(chance)
    expected = run_with_aborts(LocalModel(tiny), requests, {})
    ours = LocalModel(tiny, kv_tokens=128, device="cuda:0", max_num_batched_tokens=24)

    def sometimes_short(call, is_large):
        def short(*args):
            if is_large(args[1]) and chance.random() < 0.05:
                raise torch.OutOfMemoryError
            return call(*args)

        return short

    forward = sometimes_short(FusedRunner.forward, lambda batch: len(batch.chunks) > 2)
    monkeypatch.setattr(FusedRunner, "forward", forward)
    monkeypatch.setattr(
        CudaKernels, "sample", sometimes_short(CudaKernels.sample, lambda x: len(x) > 2)
    )
    aborts = {chance.randint(1, 80): ticket for ticket in chance.sample(range(14), 4)}
    for ticket, (deltas, scores) in run_with_aborts(ours, requests, aborts).items():
        assert deltas == expected[ticket][0]
        assert scores == pytest.approx(expected[ticket][1], abs=3e-4)


LAYOUTS = {
    "gpt2-int8": ("gpt2", {}, {"quantization": "int8"}),  # Conv1D stores its weight transposed
    "qwen3-int8": ("qwen3", {"head_dim": 24, "attention_bias": True}, {"quantization": "int8"}),
    "gemma2-half": ("gemma2", {"head_dim": 16, "sliding_window": 9}, {"dtype": "float16"}),
    "gpt-neox": ("gpt_neox", {"rotary_pct": 0.4}, {}),  # queries, keys and values interleaved
}


@pytest.mark.usefixtures("triton_source")
@pytest.mark.parametrize("case", LAYOUTS)
def test_the_kernels_own_source_takes_the_layouts_of_real_architectures(tmp_path, case):
    family, sizes, settings = LAYOUTS[case]
    folder = make_model(tmp_path, family, num_hidden_layers=1, max_position_embeddings=64, **sizes)
    ours = LocalModel(folder, 64, "cuda:0", max_num_batched_tokens=8, **settings)
    assert ours.ready.notes == []
    prompts = [list(range(3, 6)), list(range(40, 58))]
    sampling = Sampling(temperature=1, top_k=20, max_tokens=3, ignore_eos=True, logprobs=0)
    answers, scores = ours.run([Generate(prompt, sampling, echo=True) for prompt in prompts])
    theirs = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    for ticket, (prompt, deltas) in enumerate(zip(prompts, answers, strict=True)):
        got = scores[ticket][1:] + [delta.logprob.chosen.logprob for delta in deltas]
        expected = expected_logprobs(theirs, prompt + [delta.token for delta in deltas])
        assert (torch.tensor(got) - expected).abs().mean() < (0.04 if settings else 1e-4)
