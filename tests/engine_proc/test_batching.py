"""The scheduler, the block pool and the pacer, with no model."""

from hypothesis import given, settings
from hypothesis import strategies as st

from engine_proc.cache.blocks import BlockPool
from engine_proc.cache.sequence import Batch, Chunk, Sequence
from engine_proc.core.pacer import Pacer
from engine_proc.core.scheduler import Allowance, Scheduler
from engine_proc.protocol import Sampling

BLOCKS, SIZE = 8, 4


def sequence(ticket, prompt, max_tokens=1):
    return Sequence(ticket, 0, list(prompt), len(prompt), Sampling(max_tokens=max_tokens), 0, None)


@settings(max_examples=200)
@given(
    requests=st.lists(
        st.tuples(st.lists(st.integers(0, 1), min_size=1, max_size=20), st.integers(1, 12)),
        max_size=8,
    ),
    allowances=st.lists(st.builds(Allowance, st.integers(1, 5), st.integers(1, 12)), min_size=1),
    aborts=st.dictionaries(st.integers(0, 30), st.integers(0, 7)),
)
def test_every_sequence_ends_and_always_reads_its_own_history(requests, allowances, aborts):
    pool = BlockPool(BLOCKS, SIZE)
    scheduler = Scheduler(pool, max_sequences=4, max_tokens=10, max_logit_rows=4)
    sequences = [sequence(ticket, *request) for ticket, request in enumerate(requests)]
    scheduler.waiting.extend(sequences)
    cache, aborted, step = {}, set(), 0  # each slot holds the prefix that it was computed from
    while scheduler.running or scheduler.waiting:
        allowance = allowances[step % len(allowances)]
        batch = scheduler.next_batch(allowance)
        assert 0 < len(batch.token_ids()) <= 10
        assert len(batch.chunks) <= min(4, allowance.sequences)
        for chunk in batch.chunks:
            own = chunk.sequence
            for position in range(chunk.stop):
                slot = (own.blocks[position // SIZE], position % SIZE)
                if position >= chunk.start:
                    cache[slot] = own.tokens[: position + 1]
                assert cache[slot] == own.tokens[: position + 1]
        for chunk in batch.chunks:
            scheduler.record(chunk)
            if chunk.is_last:
                chunk.sequence.tokens.append(len(chunk.sequence.tokens) % 2)
                if chunk.sequence.generated == chunk.sequence.sampling.max_tokens:
                    scheduler.finish(chunk.sequence)
        if step in aborts and scheduler.abort(aborts[step]):
            aborted.add(aborts[step])
        step += 1
        assert step < 2000
    assert all(s.generated == s.sampling.max_tokens for s in sequences if s.ticket not in aborted)
    assert pool.available == BLOCKS


def test_a_finished_sequences_prefix_is_reused_until_its_blocks_are_needed():
    pool = BlockPool(BLOCKS, SIZE)

    def cached(prompt):
        own = sequence(0, prompt)
        assert pool.admit(own)
        pool.advance(own, len(prompt))
        pool.release(own)
        return own.cached

    assert [cached(range(length)) for length in (10, 13, 12)] == [0, 8, 8]
    assert cached([99, *range(1, 13)]) == 0
    assert cached([7] * 32) == 0
    assert cached(range(13)) == 0


def test_prefill_is_sized_to_the_watchdog_and_smaller_beside_streams():
    pacer = Pacer()
    pacer.watchdog_timeout = 20
    own = sequence(0, range(400))
    pacer.after_step(Batch([Chunk(own, 0, 400, 399)]), seconds=2)
    alone, beside = (pacer.allowance(streams=n, depth=0).prefill_tokens for n in (0, 2))
    assert 600 < alone < 1000
    assert 50 < beside < 100
    assert pacer.allowance(streams=0, depth=30_000).prefill_tokens < alone / 4
