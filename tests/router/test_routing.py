"""Which replica gets a request, on scripted engines."""

from types import SimpleNamespace

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import invariant, rule

from gpu_share.devices import Device
from router.backends.handle import Gone
from router.planning.spec import ReplicaSpec
from router.policy.prefixes import Prefixes
from router.policy.replica import Replica
from router.policy.restart import RestartPolicy
from tests.router import test_state_machine as single

POISON = single.POISON


class Replicated(single.World):
    def __init__(self, **settings):
        super().__init__(replicas=2, **settings)
        self.open_seat(replica=1)
        self.model.serving[1].spec.number = self.model.serving[0].spec.number

    def open_seat(self, replica=0, weights=1):
        device = Device(f"cuda:{replica}", 1)
        spec = SimpleNamespace(weights=weights, max_num_seqs=8, budget=1, device=device)
        generation = ReplicaSpec(spec, None, index=replica)
        seat = Replica(generation, self.model, self, RestartPolicy(), on_vacated=list)
        self.model.replicas.append(seat)
        self.model.promote(seat, self.now)
        self.model.advance(self.now)

    def where(self, entry):
        return next((seat.index for seat in self.model.replicas if entry in seat.running), None)

    def engine_of(self, replica):
        return self.model.serving[replica].engine.handle

    def hear_out(self, engine):
        while engine.events:
            self.deliver(engine)


def ready():
    world = Replicated()
    world.run(1)
    world.model.activity = None
    for seat in world.model.replicas:  # a scripted engine's cache is tiny
        seat.engine.prefixes = Prefixes(tokens=1 << 20)
    return world


def test_requests_go_to_the_least_loaded_and_take_turns_when_both_are_idle():
    world = ready()
    heavy = world.submit("a", 99, n=3)
    assert [world.where(world.submit(str(i), 99)) for i in range(5)] == [1, 1, 1, 0, 1]
    assert world.where(heavy) == 0
    world, places = ready(), []
    for _ in range(4):
        places.append(world.where(world.submit("a", 1)))
        world.run(1)
    assert places == [0, 1, 0, 1]


def test_a_known_prefix_draws_a_request_until_that_replica_is_well_ahead():
    world, document = ready(), "word " * 2000
    places = [world.where(world.submit(f"{document}{i}", 99)) for i in range(6)]
    assert places == [0, 0, 0, 0, 1, 1]


def test_past_a_prefix_that_both_hold_the_rest_decides():
    world, system = ready(), "rule " * 2000
    for _ in range(6):
        world.submit(system, 1)
    world.run(2)
    first = world.submit(system + "story " * 200, 99)
    assert world.where(world.submit(system + "story " * 201, 99)) == world.where(first)


def test_after_an_outside_kill_a_stream_moves_before_the_replacement_is_ready():
    world = ready()
    entry = world.submit("a", 9)
    world.run(3)
    engine = world.engine_of(0)
    engine.die(-9)
    world.hear_out(engine)
    assert (world.where(entry), world.model.state) == (1, "ready")
    world.run(9)
    assert ([d.index for d in entry.deltas], world.model.stats.resumed) == (list(range(9)), 1)


def test_a_suspect_and_its_copy_stay_off_the_sibling_and_hold_up_nobody():
    world = ready()
    poison, sibling = world.submit(POISON, 9), world.engine_of(1)
    world.run(1)
    copy, other = world.submit(POISON, 9), world.submit("fine", 9)
    assert (world.where(copy), world.where(other)) == (None, 1)
    world.run(20)
    assert [e.error and e.error.status for e in (poison, copy, other)] == [422, 422, None]
    assert (sibling.alive, world.model.restarts, world.model.stats.convicted) == (True, 2, 1)


def test_a_suspect_whose_node_is_lost_waits_for_its_own_replica():
    world = ready()
    poison = world.submit(POISON, 9)
    world.run(1)
    replacement = world.engine_of(0)
    replacement.alive = False
    replacement.events.append(Gone(lost_node="n"))
    world.run(10)
    assert (poison.ended, world.engine_of(1).alive, world.model.restarts) == (False, True, 1)
    world.open_seat(replica=0)
    world.run(20)
    assert (poison.error.status, len(world.engine_of(1).work)) == (422, 0)


class ReplicatedSupervision(single.Supervision):
    """The same promises with two replicas, which a reload replaces one at a time."""

    def __init__(self):
        super().__init__()
        self.world = Replicated(queue_timeout=1e6, watchdog_timeout=5, max_queue=6)
        self.faulted_at = {}

    @rule(replica=st.integers(0, 1), exit_code=st.sampled_from([-9, -11]))
    def either_engine_dies(self, replica, exit_code):
        if self.world.model.serving[replica].engine:
            self.world.engine_of(replica).die(exit_code)
            self.excuses.add("request_crashed_engine")

    @rule(replica=st.integers(0, 1), cut_short=st.booleans())
    def reload(self, replica, cut_short):
        old = self.world.model.serving[replica]
        self.world.open_seat(replica, weights=len(self.world.engines) + 1)
        if cut_short:
            old.stop(self.world.now)
            self.world.model.advance(self.world.now)
            self.excuses.add("model_unavailable")

    @invariant()
    def a_suspect_runs_on_one_replica_only(self):
        for entry in self.world.entries:
            if entry.strikes and (replica := self.world.where(entry)) is not None:
                assert self.faulted_at.setdefault(entry, replica) == replica


TestReplicatedSupervision = ReplicatedSupervision.TestCase
TestReplicatedSupervision.settings = settings(max_examples=150, stateful_step_count=40)
