"""The scheduler, the caches' bookkeeping and the pacer, with no model."""

from unittest.mock import patch

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from engine_proc.cache.index import ROW_BYTES, BlockIndex
from engine_proc.cache.layout import CacheLayout, PoolSizes, Window
from engine_proc.cache.manager import CacheManager
from engine_proc.cache.sequence import Batch, Chunk, Sequence, Tile
from engine_proc.core.pacer import Pacer
from engine_proc.core.scheduler import Allowance, Scheduler
from engine_proc.protocol import Priority, Sampling, Scheduled

BLOCKS, SIZE, IMAGE = 12, 4, 7
WHOLE_STEP = Allowance(4, 10)


def sequence(ticket, prompt, max_tokens=1, image_at=None):
    own = Sequence(ticket, 0, list(prompt), len(prompt), Sampling(max_tokens=max_tokens), 0, None)
    if image_at is not None and image_at + IMAGE < len(prompt):
        span = range(image_at, image_at + IMAGE)
        own.tiles = [Tile(list(span), span, bytes([image_at]), list, bidirectional=True)]
    return own


class Memory:
    """Each place holds the prefix that it was computed from. Reading anything else fails."""

    def __init__(self, layout):
        self.layout, self.keys, self.states = layout, {}, {}

    def run(self, batch):
        for chunk in batch.chunks:  # a step's sequences run at the same time
            own = chunk.sequence
            assert own.image_around(chunk.stop) is None
            for place, position in self.places(chunk):
                if position >= chunk.start:
                    self.keys[place] = own.tokens[: position + 1]
            if chunk.state_slots:
                source, target = chunk.state_slots
                assert self.states.get(source, []) == own.tokens[: chunk.start]
                others = [c.state_slots for c in batch.chunks if c is not chunk]
                assert not any(target in slots for slots in others)
                self.states[target] = own.tokens[: chunk.stop]
        for chunk in batch.chunks:
            for place, position in self.places(chunk):
                assert self.keys[place] == chunk.sequence.tokens[: position + 1]

    def places(self, chunk):
        firsts = [0, *(window.first_seen(chunk.start) for window in self.layout.windows)]
        for pool, blocks in enumerate([chunk.blocks, *chunk.window_blocks]):
            for position in range(firsts[pool], chunk.stop):
                assert blocks[position // SIZE] >= 0
                yield (pool, blocks[position // SIZE], position % SIZE), position


def serve(scheduler, sequences, allowances=(WHOLE_STEP,), aborts=()):
    """Returns the tickets that were aborted."""
    scheduler.memory = getattr(scheduler, "memory", Memory(scheduler.cache.layout))
    for own in sequences:
        scheduler.add([own])
    aborted, step = set(), 0
    while scheduler.running or scheduler.waiting:
        for own in scheduler.running:
            if own.tiles and not own.computable and own.next_tile:
                own.next_tile.features = []
        allowance = allowances[step % len(allowances)]
        batch = scheduler.next_batch(allowance)
        assert len(batch.token_ids()) <= 10 + IMAGE * any(own.tiles for own in sequences)
        assert len(batch.chunks) <= min(4, allowance.sequences)
        scheduler.memory.run(batch)
        for chunk in batch.chunks:
            scheduler.record(chunk)
            if chunk.is_last:
                chunk.sequence.tokens.append(len(chunk.sequence.tokens) % 2)
                if chunk.sequence.generated == chunk.sequence.sampling.max_tokens:
                    scheduler.finish(chunk.sequence)
        if step in aborts and scheduler.abort(aborts[step]):
            aborted.add(aborts[step])
        step += 1
        assert step < 4000
    return aborted


def new_scheduler(layout, sizes):
    return Scheduler(CacheManager(layout, sizes), max_sequences=4, max_tokens=10, max_logit_rows=4)


PROMPTS = st.builds(
    lambda a, b: [0] * a + b,
    st.integers(0, 24),
    st.lists(st.integers(0, 1), min_size=1, max_size=12),
)
WINDOWS = st.lists(st.builds(Window, st.integers(1, 13), st.booleans()), max_size=2, unique=True)


@settings(max_examples=400)
@given(
    requests=st.lists(
        st.tuples(PROMPTS, st.integers(1, 12), st.none() | st.integers(0, 12)), max_size=8
    ),
    allowances=st.lists(st.builds(Allowance, st.integers(1, 5), st.integers(1, 12)), min_size=1),
    aborts=st.dictionaries(st.integers(0, 30), st.integers(0, 7)),
    windows=WINDOWS,
    recurrent=st.booleans(),
    slots=st.integers(1, 5),
)
def test_every_sequence_ends_and_always_reads_its_own_history(
    requests, allowances, aborts, windows, recurrent, slots
):
    layout = CacheLayout(SIZE, tuple(windows), recurrent, image_tokens=IMAGE)
    scheduler = new_scheduler(layout, layout.sizes(BLOCKS * SIZE, slots))
    sequences = [sequence(ticket, *request) for ticket, request in enumerate(requests)]
    aborted = serve(scheduler, sequences, allowances, aborts)
    assert all(s.generated == s.sampling.max_tokens for s in sequences if s.ticket not in aborted)
    assert scheduler.cache.used_part == 0


class ChecksumsOfMemory:
    """Stands for the kernels, and for one pool. The last pool holds the recurrent states."""

    device, block_size = torch.device("cpu"), SIZE

    def __init__(self, memory, pool):
        self.memory, self.pool = memory, pool

    def checksums(self, _, entries):
        return torch.tensor([[hash(repr(self.content(*each))), 0] for each in entries.tolist()])

    def content(self, block, tokens):
        if self.pool > len(self.memory.layout.windows):
            return self.memory.states[block]
        return [self.memory.keys[self.pool, block, offset] for offset in range(tokens)]


@settings(max_examples=300)
@given(
    requests=st.lists(
        st.tuples(PROMPTS, st.integers(1, 12), st.none() | st.integers(0, 12)), max_size=6
    ),
    crashes=st.dictionaries(st.integers(0, 40), st.sampled_from(["in a step", "between steps"])),
    windows=WINDOWS,
    recurrent=st.booleans(),
    slots=st.integers(1, 5),
    reads_late=st.booleans(),
)
@patch("engine_proc.cache.manager._ENTRY_TOKENS", 2)
def test_after_any_crash_the_index_names_only_what_the_blocks_hold(
    requests, crashes, windows, recurrent, slots, reads_late
):
    layout = CacheLayout(SIZE, tuple(windows), recurrent, image_tokens=IMAGE)
    sizes, memory = layout.sizes(BLOCKS * SIZE, slots), Memory(layout)
    rows = [torch.zeros(count * ROW_BYTES, dtype=torch.uint8) for count in sizes.counts]
    sequences = [sequence(ticket, *request) for ticket, request in enumerate(requests)]

    def restart():
        indexes = [BlockIndex(ChecksumsOfMemory(memory, i), True, r) for i, r in enumerate(rows)]
        cache = CacheManager(layout, sizes, indexes)
        assert all(index.verify(index.unverified) for index in indexes)
        scheduler = Scheduler(cache, max_sequences=4, max_tokens=10, max_logit_rows=4)
        for ticket, old in enumerate(sequences):
            sequences[ticket] = new = sequence(ticket, *requests[ticket])
            new.tokens, new.ended = old.tokens, old.ended
        scheduler.waiting.extend(own for own in sequences if not own.ended)
        return scheduler, indexes

    scheduler, indexes = restart()
    for step in range(4000):
        for own in scheduler.running:
            if own.tiles and not own.computable and own.next_tile:
                own.next_tile.features = []
        memory.run(batch := scheduler.next_batch(WHOLE_STEP))
        if crashes.get(step) == "in a step":
            scheduler, indexes = restart()
            continue
        for index in indexes:  # a GPU's step is read after the next has been launched
            index.enter()
        for chunk in batch.chunks:
            scheduler.record(chunk)
        for index in indexes:
            index.launch()
            if not reads_late:
                index.enter()
        for own in (chunk.sequence for chunk in batch.chunks if chunk.is_last):
            own.tokens.append(len(own.tokens) % 2)
            if own.generated == own.sampling.max_tokens:
                scheduler.finish(own)
        if step in crashes:
            scheduler, indexes = restart()
        if not (scheduler.running or scheduler.waiting):
            break
    assert all(own.generated == own.sampling.max_tokens for own in sequences)
    assert scheduler.cache.used_part == 0


def cached(scheduler, prompt, max_tokens=1):
    serve(scheduler, [own := sequence(0, prompt, max_tokens)])
    return own.cached


def test_a_finished_sequences_prefix_is_reused_until_its_blocks_are_needed():
    scheduler = new_scheduler(CacheLayout(SIZE), PoolSizes(8))
    assert [cached(scheduler, range(length)) for length in (10, 13, 12)] == [0, 8, 8]
    assert cached(scheduler, [99, *range(1, 13)]) == 0
    assert cached(scheduler, [7] * 32) == 0
    assert cached(scheduler, range(13)) == 0


def test_a_window_holds_a_long_sequence_in_a_few_blocks_and_its_end_is_reused():
    layout = CacheLayout(SIZE, (Window(8),))
    scheduler = new_scheduler(layout, layout.sizes(400, 1))
    assert layout.sizes(400, 1).window_blocks == (4,)
    assert [cached(scheduler, range(length)) for length in (201, 300, 100)] == [0, 200, 0]


def test_a_recurrent_state_is_reused_after_a_prompt_an_answer_and_a_shared_prefix():
    scheduler = new_scheduler(CacheLayout(SIZE, recurrent=True), PoolSizes(200, slots=8))
    prompt, answer = [*range(5, 55)], [index % 2 for index in range(50, 80)]
    assert [cached(scheduler, prompt, 30), cached(scheduler, prompt)] == [0, 40]
    assert cached(scheduler, prompt + answer + [9] * 20) == 76
    assert [cached(scheduler, prompt[:21] + [tail] * 30) for tail in (70, 71, 72)] == [0, 20, 20]


def test_prefill_is_sized_to_the_watchdog_and_smaller_beside_streams():
    pacer = Pacer()
    pacer.watchdog_timeout = 20
    own = sequence(0, range(400))
    pacer.after_step(Batch([Chunk(own, 0, 400, 399)]), seconds=2)
    alone, beside = (pacer.allowance(streams=n, depth=0).prefill_tokens for n in (0, 2))
    assert 600 < alone < 1000
    assert 50 < beside < 100
    assert pacer.allowance(streams=0, depth=30_000).prefill_tokens < alone / 4


def prioritized(scheduler, ticket, priority, tokens):
    own = sequence(ticket, [ticket] * tokens, max_tokens=4)
    own.priority = priority
    scheduler.add([own])
    return own


def test_a_higher_priority_takes_the_cache_of_a_lower_one_and_both_are_announced():
    scheduler = new_scheduler(CacheLayout(SIZE), PoolSizes(BLOCKS, (), 1))
    low = prioritized(scheduler, 0, Priority.LOW, 30)
    scheduler.next_batch(WHOLE_STEP)
    assert (scheduler.news(), scheduler.news()) == (Scheduled([0], []), None)
    same, high = (
        prioritized(scheduler, *each, 30) for each in ((1, Priority.LOW), (2, Priority.HIGH))
    )
    assert [chunk.sequence for chunk in scheduler.next_batch(WHOLE_STEP).chunks] == [high]
    assert (scheduler.news(), list(scheduler.waiting)) == (Scheduled([2], [0]), [low, same])
    serve(scheduler, [])
    assert [own.generated for own in (low, same, high)] == [4] * 3


def test_only_so_many_requests_overtake_one_of_a_lower_priority():
    scheduler = new_scheduler(CacheLayout(SIZE), PoolSizes(BLOCKS, (), 1))
    low = prioritized(scheduler, 0, Priority.LOW, 3)
    for ticket in range(1, 100):
        prioritized(scheduler, ticket, Priority.HIGH, 3)
    assert scheduler.waiting.index(low) == 16
