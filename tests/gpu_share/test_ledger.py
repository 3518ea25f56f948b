import contextlib
from functools import partial

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from gpu_share.footprint import DoesNotFit
from gpu_share.ledger import Lease, Ledger, Share

TOTALS = {"a": 10, "b": 6}
models = st.sampled_from("vwxyz")
shares = st.builds(Share, st.sampled_from("ab"), st.integers(1, 10), st.booleans())


class Models(RuleBasedStateMachine):
    """Models that use the ledger as the router's do, in any order."""

    def __init__(self):
        super().__init__()
        self.ledger = Ledger(TOTALS)
        self.leases = {model: [] for model in "vwxyz"}
        self.used = dict.fromkeys("vwxyz", 0)

    def lease(self, model, share):
        return Lease(model, share, partial(self.used.get, model))

    @rule(model=models, share=shares)
    def begin_change(self, model, share):
        with contextlib.suppress(DoesNotFit):
            if len(claims := self.ledger.claims(model)) < 2:
                self.ledger.claim(model, [*claims, share])

    @rule(model=models)
    def load(self, model):
        if (claims := self.ledger.claims(model)) and not self.leases[model]:
            self.leases[model].append(self.lease(model, claims[-1]))
            self.ledger.request(self.leases[model][0])

    @rule(model=models)
    def overlap(self, model):
        if [lease.granted for lease in self.leases[model]] == [True]:
            second = self.lease(model, self.ledger.claims(model)[-1])
            if self.ledger.borrow(second):
                self.leases[model].append(second)

    @rule(model=models)
    def end_change(self, model):
        while len(self.leases[model]) > 1:
            self.ledger.release(self.leases[model].pop(0))
        kept = [lease.share for lease in self.leases[model]]
        self.ledger.claim(model, kept or self.ledger.claims(model)[-1:])

    @rule(model=models)
    def use(self, model):
        self.used[model] = max(self.used.values()) + 1

    @rule(model=models, remove=st.booleans())
    def unload(self, model, remove):
        while self.leases[model]:
            self.ledger.release(self.leases[model].pop())
        if remove:
            self.ledger.claim(model, [])

    @invariant()
    def never_hands_out_more_than_there_is(self):
        held = [lease for each in self.leases.values() for lease in each if lease.granted]
        for device, total in TOTALS.items():
            assert sum(lease.share.size for lease in held if lease.share.device == device) <= total

    def teardown(self):
        """Once changes end and evicted models leave, nobody is still waiting."""
        for model in self.leases:
            self.end_change(model)
        while evicted := [m for m, each in self.leases.items() if each and each[0].wanted_back]:
            self.unload(evicted[0], remove=False)
        assert all(lease.granted for each in self.leases.values() for lease in each)


TestModels = Models.TestCase
TestModels.settings = settings(max_examples=200, stateful_step_count=40)


def loaded(ledger, model, size, used, on_demand=True):
    share = Share("a", size, on_demand)
    ledger.claim(model, [share])
    lease = Lease(model, share, lambda: used)
    ledger.request(lease)
    return lease


def test_eviction_takes_the_least_recently_used_and_no_more_than_needed():
    ledger = Ledger(TOTALS)
    resident = loaded(ledger, "resident", 1, used=0, on_demand=False)
    others = [loaded(ledger, *each) for each in (("tiny", 1, 1), ("old", 4, 2), ("new", 4, 3))]
    waiter = loaded(ledger, "waiter", 4, used=4)
    assert [lease.wanted_back for lease in (resident, *others)] == [False, False, True, False]
    assert not waiter.granted
    ledger.release(others[1])
    assert waiter.granted


def test_a_small_request_does_not_overtake_a_large_one():
    ledger = Ledger(TOTALS)
    loaded(ledger, "holder", 6, used=0)
    loaded(ledger, "large", 8, used=1)
    assert not loaded(ledger, "small", 1, used=2).granted


def test_residents_and_the_largest_on_demand_share_must_fit():
    ledger = Ledger(TOTALS)
    ledger.claim("resident", [Share("a", 4)])
    ledger.claim("one", [Share("a", 6, on_demand=True)])
    with pytest.raises(DoesNotFit, match=r"resident 0\.40 \+ two 0\.70 = 1\.10"):
        ledger.claim("two", [Share("a", 7, on_demand=True)])
    assert ledger.claims("two") == []


def test_a_second_copy_cannot_take_what_a_resident_model_is_owed():
    ledger = Ledger(TOTALS)
    first = loaded(ledger, "m", 4, used=0, on_demand=False)
    ledger.claim("not loaded yet", [Share("a", 3)])
    assert not ledger.borrow(Lease("m", first.share, float))
    assert ledger.borrow(Lease("m", Share("a", 3), float))


def test_a_victim_is_no_longer_asked_to_leave_once_its_waiter_has_left():
    ledger = Ledger(TOTALS)
    victim, waiter = loaded(ledger, "victim", 6, used=0), loaded(ledger, "waiter", 6, used=1)
    assert victim.wanted_back
    ledger.release(waiter)
    assert not victim.wanted_back
