"""The rules as tables: observations in, actions out. There is no model here."""

import math
import subprocess
import sys

import pytest

from icefall_stability.events import Cause, CutFault
from icefall_stability.guard.config import GuardConfig
from icefall_stability.guard.policy import actions as do
from icefall_stability.guard.policy import observations as seen
from icefall_stability.guard.policy.decide import decide
from icefall_stability.guard.policy.quarantine import BadCut
from icefall_stability.guard.policy.resume import fresh
from icefall_stability.guard.policy.state import RollbackRecord, Setup, Snapshot, Suspicion

SETUP = Setup(GuardConfig(), asked_lr=0.045, scaled_adam=True)
SNAPSHOTS = [Snapshot(n, n, 0.045) for n in (0, 800, 900, 1000)]
CLEAN = seen.Gradient(1051, cuts=16, frames=1600, loss=800.0, loss_per_frame=0.5, norm=100.0)


@pytest.fixture(scope="module")
def state():
    """A healthy run at update 1,050, whose best snapshot is that of update 800."""
    state = fresh("run", SETUP)
    for _ in range(60):
        state = decide(CLEAN, state, SETUP).state
    return state.with_progress(step=1050, updates=1050, surge=())._replace(
        snapshots=tuple(SNAPSHOTS),
        best=800,
        since_rollback=1050,
        last_audit=1025,
        rates=state.rates._replace(last_lr_ratio=1.0),
    )


def names(decision):
    return " ".join(type(action).__name__ for action in decision.actions)


def cuts(count, reason=CutFault.NON_FINITE_LOSS):
    return [BadCut(f"c{n}", reason, 1.0) for n in range(count)]


def step(clean=16, failing=0, works=True, **report):
    found = seen.RankReport(
        clean, failing_cuts=cuts(failing), model_works_on_other_cuts=works, **report
    )
    return CLEAN._replace(cuts=clean, reports=[found])


@pytest.mark.parametrize(
    "gradient, times, actions, quarantined",
    [
        (CLEAN, 1, "Hold Update", 0),
        (CLEAN._replace(completes_update=False), 1, "Hold Done", 0),
        (step(passing_fault=CutFault.NON_FINITE_LOSS), 1, "Hold Update", 0),
        (step(15, bad_data=cuts(1, CutFault.UNREADABLE)), 1, "Hold Update", 1),
        (step(15, failing=1), 1, "Hold Update", 1),
        (step(15, failing=1, passes_with_smaller_weights=True), 1, "Discard CheckWeights", 0),
        (step(0, failing=16, works=False), 1, "Discard CheckWeights", 0),
        (step(0, failing=16, works=False), 3, "Discard TryWeights", 0),
        (step(0, weights_non_finite=True), 1, "Discard Audit", 0),
        (step(0, raised=16), 1, "Discard CheckWeights", 0),
        (step(0, raised=16), 3, "Discard Done", 0),
        (step(finite_in_fp32=True, finite_in_bf16=True), 1, "Hold Update", 0),
        (CLEAN._replace(norm=math.inf), 1, "ShrinkScale CheckWeights", 0),
        (CLEAN._replace(norm=math.inf, scale_after_overflow=1e-6), 1, "LocateOverflow", 0),
        (CLEAN._replace(norm=500.0), 1, "Hold Update", 0),
        (CLEAN._replace(norm=1e5), 3, "Discard CheckWeights", 0),
        (CLEAN._replace(norm=1e5), 4, "Hold Update", 0),
        (step(0), 50, "Discard SaveSnapshot Stop", 0),
    ],
)
def test_what_becomes_of_a_batch(state, gradient, times, actions, quarantined):
    for _ in range(times):
        decision = decide(gradient, state, SETUP)
        state = decision.state
    assert (names(decision), len(state.quarantine.notes)) == (actions, quarantined)


def audited(present, snapshots, deaf=False, **action):
    """Each number is a loss a frame, on each of four batches."""
    losses = {s: seen.Losses([100 * x] * 4) for s, x in zip(SNAPSHOTS, snapshots)}
    paths = {s.updates: "path" for s in SNAPSHOTS}
    now = seen.Losses([100 * present] * 4, (1.0, 1.0 if deaf else 2.0))
    return seen.Audited(do.Audit(SNAPSHOTS, **action), [100] * 4, now, losses, paths)


def growing(state):
    health = state.progress.health
    return state.with_progress(health=health._replace(norm=3 * health.lowest_norm))


def warming_up(state):
    return state._replace(rates=state.rates._replace(last_lr_ratio=4.0))


@pytest.mark.parametrize(
    "prepare, ratio, updates_borne, remedy",
    [
        (None, 1.3, None, None),
        (None, 2, 325, "Audit"),
        (None, 10, 100, "Audit"),
        (None, 1000, 0, "Audit"),
        (warming_up, 2.5, None, None),
        (warming_up, 20, 100, "Audit"),
        (growing, 1.1, None, None),
        (growing, 1.3, 50, "SetRate Explain Done"),
        (growing, 3, 50, "Audit"),
    ],
)
def test_the_worse_the_weights_the_shorter_the_wait(state, prepare, ratio, updates_borne, remedy):
    state, found = prepare(state) if prepare else state, (None, None)
    for waited in range(0, 1000, 25):
        state = state.with_progress(updates=1051 + waited)
        decision = decide(audited(ratio * 0.5, [3, 0.5, 0.5, 0.5]), state, SETUP)
        state = decision.state
        if names(decision) not in ("Done", "SaveSnapshot"):
            found = waited, names(decision)
            break
    assert found == (updates_borne, remedy)


def test_the_wait_is_that_of_the_worst_audit(state):
    actions = []
    for n, ratio in enumerate([9, 1.5, 1.5, 1.5, 1.5]):
        state = state.with_progress(updates=1051 + 25 * n)
        decision = decide(audited(ratio * 0.5, [3, 0.5, 0.5, 0.5]), state, SETUP)
        state = decision.state
        actions.append(names(decision))
    assert actions == ["Done"] * 4 + ["Audit"]


@pytest.mark.parametrize("last_loss, actions", [(0.6, "Done"), (5.0, "Audit")])
def test_an_audit_on_the_heels_of_a_fault_knows_it_for_sudden(state, last_loss, actions):
    state = decide(CLEAN._replace(loss_per_frame=last_loss), state, SETUP).state
    assert names(decide(audited(6, [3, 0.5, 0.5, 0.5]), state, SETUP)) == actions


@pytest.mark.parametrize(
    "was_suspect, updates, actions",
    [(True, 3000, "Audit"), (False, 3000, "Done"), (True, 1050, "Done")],
)
def test_a_run_that_was_suspect_must_regain_an_early_best(state, was_suspect, updates, actions):
    state = state.with_progress(updates=updates)._replace(was_suspect=was_suspect)
    assert names(decide(audited(0.65, [3, 0.5, 0.6, 0.6], final=True), state, SETUP)) == actions


def test_one_bad_batch_makes_no_case(state):
    audit = audited(0.5, [3, 0.5, 0.5, 0.5])._replace(present=seen.Losses([50, 50, 5000, 50]))
    assert decide(audit, state, SETUP).state.suspicion is None


@pytest.mark.parametrize(
    "present, deaf, sound",
    [(0.7, False, True), (0.9, False, False), (0.4, True, False), (0.001, True, True)],
)
def test_the_last_audit(state, present, deaf, sound):
    decision = decide(audited(present, [3, 0.5, 0.5, 0.5], deaf, final=True), state, SETUP)
    assert [event.kind for event in decision.events] == ["verdict"] * sound
    assert names(decision) == ("Done" if sound else "Audit")


@pytest.mark.parametrize("base_lr, actions", [(0.045, "Done"), (0.04, "Audit")])
def test_a_rate_that_was_cut_does_not_excuse_the_final_weights(state, base_lr, actions):
    state = warming_up(state)._replace(history=state.history._replace(base_lr=base_lr))
    assert names(decide(audited(1.2, [3, 0.5, 0.5, 0.5], final=True), state, SETUP)) == actions


@pytest.mark.parametrize("backwards, sound", [(3.1, False), (30.0, True)])
def test_ending_a_warm_up_above_the_start_is_sound_only_in_fine_tuning(state, backwards, sound):
    start = {SNAPSHOTS[0]: seen.Losses([300] * 4, (3.0, backwards))}
    audit = audited(4, [3], final=True)._replace(snapshots=start)
    assert names(decide(audit, warming_up(state), SETUP)) == ("Done" if sound else "Audit")


@pytest.mark.parametrize(
    "was_suspect, other_audio, restarts",
    [(True, 101, True), (False, 101, False), (True, 150, False)],
)
def test_an_unsteady_run_that_ignores_its_audio_starts_anew(
    state, was_suspect, other_audio, restarts
):
    def deafened(audit):
        snapshots = {s: x._replace(hearing=(100, other_audio)) for s, x in audit.snapshots.items()}
        return audit._replace(
            present=audit.present._replace(hearing=(100, 101)), snapshots=snapshots
        )

    state = state._replace(was_suspect=was_suspect)
    decision = decide(deafened(audited(0.5, [3, 0.5, 0.5, 0.5], final=True)), state, SETUP)
    if restarts:
        audit = audited(0.5, [3, 0.5, 0.5, 0.5], failure=decision.actions[0].failure)
        (action,) = decide(deafened(audit), state, SETUP).actions
        assert (action.target.updates, action.base_lr) == (0, 0.04)
    else:
        assert names(decision) == "Done" and "NO USE OF ITS AUDIO" in str(decision.events[0])


@pytest.mark.parametrize("loss, actions", [(0.1, "SaveSnapshot Stop"), (0.45, "Done")])
def test_a_steady_run_may_not_end_on_the_tokens_frequencies(state, loss, actions):
    for _ in range(60):
        state = decide(CLEAN._replace(loss_per_frame=loss), state, SETUP).state
    same = seen.Losses([100 * loss] * 4, (100, 101))
    audit = audited(loss, [], final=True)._replace(present=same, snapshots={SNAPSHOTS[1]: same})
    assert names(decide(audit, state, SETUP)) == actions


def after(*rollbacks, base_lr=0.045, cause=Cause.WEIGHTS):
    records = tuple(RollbackRecord(at, to, 100, cause, lr) for at, to, lr in rollbacks)
    return lambda s: s._replace(history=s.history._replace(rollbacks=records, base_lr=base_lr))


def decaying(state):
    return state._replace(suspicion=Suspicion(950, False, 0.5))


@pytest.mark.parametrize(
    "prepare, present, snapshots, target, base_lr",
    [
        (None, math.inf, [3, 0.5, 0.6, 0.7], 1000, 0.045),  # an accident
        (None, math.inf, [3, 0.5, 0.6, 2.0], 900, 0.045),  # the newest was spoilt already
        (None, math.inf, [math.inf] * 4, 1000, 0.045),  # nothing could be measured
        (decaying, 1.0, [3, 0.5, 0.6, 0.8], 900, 0.045),
        (after((900, 800, 0.045)), math.inf, [3, 0.5, 0.5, 0.5], 1000, 0.045),  # it had passed
        (after((1060, 1000, 0.045)), math.inf, [3, 0.5, 0.5, 0.5], 1000, 0.04),
        (after((1060, 1000, 0.045), base_lr=0.04), math.inf, [3, 0.5, 0.5, 0.5], 900, 0.02),
        (lambda s: growing(decaying(s)), 2.0, [3, 0.5, 0.9, 1.5], 900, 0.01125),
    ],
)
def test_where_a_rollback_goes_and_at_what_rate(
    state, prepare, present, snapshots, target, base_lr
):
    audit = audited(present, snapshots, failure=do.Failure(Cause.WEIGHTS))
    (action,) = decide(audit, prepare(state) if prepare else state, SETUP).actions
    assert (type(action), action.target.updates, action.base_lr) == (do.RollBack, target, base_lr)


@pytest.mark.parametrize(
    "reached, lowered_to, warm_up, target, base_lr",
    [
        (1200, 0.02, 0, 1000, 0.045),  # it fails short of where the old rate had got
        (1200, 0.04, 0, 1000, 0.02),  # so small a cut proves nothing
        (1000, 0.022, 60, 900, 0.022),  # it has barely moved
        (1000, 0.022, 0, 900, 0.02),
    ],
)
def test_a_far_lower_rate_that_does_not_help_clears_the_rate(
    state, reached, lowered_to, warm_up, target, base_lr
):
    state = after((reached + 60, reached, 0.045), base_lr=lowered_to, cause=Cause.LOSS)(state)
    state = state._replace(since_rollback=50, warm_up=warm_up)
    audit = audited(50, [3, 0.5, 0.5, 0.5], failure=do.Failure(Cause.LOSS))
    (action,) = decide(audit, state, SETUP).actions
    assert (action.target.updates, action.base_lr) == (target, base_lr)


@pytest.mark.parametrize(
    "prepare, config, obstacle",
    [
        (None, {"max_rollbacks": 0}, do.Obstacle.BUDGET_SPENT),
        (None, {"max_rollback_steps": 49}, do.Obstacle.TOO_FAR),
        (after((1060, 1000, 0.04), base_lr=0.02), {}, do.Obstacle.AT_FLOOR),
        (lambda s: growing(decaying(s)), {"min_base_lr": 0.045}, do.Obstacle.AT_FLOOR),
    ],
)
def test_when_it_stops_instead(state, prepare, config, obstacle):
    audit = audited(math.inf, [3, 0.5, 0.5, 0.5], failure=do.Failure(Cause.WEIGHTS))
    setup = SETUP._replace(config=GuardConfig(**config))
    (action,) = decide(audit, prepare(state) if prepare else state, setup).actions
    assert (type(action), action.obstacle) == (do.Stop, obstacle)


@pytest.mark.parametrize(
    "failing, outage, actions",
    [([], 0, "Audit"), (["rank 1"], 0, "Done"), (["rank 1"], 200, "SaveSnapshot Stop")],
)
def test_a_failing_device_is_waited_for(state, failing, outage, actions):
    state = state._replace(counts=state.counts._replace(outage=outage))
    assert names(decide(seen.Tried(do.Failure(Cause.NON_FINITE), failing), state, SETUP)) == actions


@pytest.mark.parametrize("most", [3, 6])
def test_thinning_never_loses_the_best(state, most):
    setup = SETUP._replace(config=GuardConfig(max_snapshots=most))
    for updates in range(1200, 3200, 200):
        state = state.with_progress(updates=updates)._replace(last_audit=updates)
        state = decide(seen.Updated(state.rates, state.rates), state, setup).state
        kept = [snapshot.updates for snapshot in state.snapshots]
        assert len(kept) <= most and {800, updates} <= set(kept)


def test_the_policy_loads_without_torch():
    code = "import sys, icefall_stability.guard.policy.decide; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
