"""The supervisor: the one owner of a run's restarts and requeues."""

import contextlib
import os
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from pathlib import Path

from slurmkit.compute.attempt import disk_space
from slurmkit.compute.attempt.driver import AttemptDriver
from slurmkit.compute.attempt.start_ranks import AttemptPlan
from slurmkit.compute.attempt.state import Phase
from slurmkit.compute.backends.base import Backend, JobState, LocalBackend
from slurmkit.compute.backends.container import check_container
from slurmkit.compute.backends.interruptions import Interruptions
from slurmkit.compute.backends.kubernetes import startup
from slurmkit.compute.backends.kubernetes.backend import KubernetesBackend
from slurmkit.compute.backends.kubernetes.relay import Relay
from slurmkit.compute.backends.slurm.allocation import Allocation
from slurmkit.compute.backends.slurm.backend import SlurmBackend
from slurmkit.compute.node import own_copy
from slurmkit.compute.sidecars.mirror import SHORT_WAIT_S, mirrored
from slurmkit.compute.sidecars.trackers import tracked
from slurmkit.compute.supervisor import on_end, policy, predecessors
from slurmkit.compute.supervisor.crew import Crew, check_allocation
from slurmkit.compute.supervisor.keepers import Keepers
from slurmkit.compute.supervisor.last_diagnosis import explain_failure
from slurmkit.compute.supervisor.node_check import refuse_bad_nodes
from slurmkit.compute.supervisor.open_run import open_run, require_frozen_code
from slurmkit.compute.supervisor.own_checkpoints import guard_against_starting_over, with_resume_args
from slurmkit.compute.supervisor.policy import Situation
from slurmkit.compute.supervisor.trials import Trials
from slurmkit.core.checkpoints.rollback import roll_back_if_asked
from slurmkit.core.checkpoints.store import Store
from slurmkit.core.config.workload import SMOKE_STEPS, Workload
from slurmkit.core.errors import CheckpointError, SlurmError, UsageError, say
from slurmkit.core.hub import hub_cache
from slurmkit.core.runs import history, owners
from slurmkit.core.runs.directory import AttemptDir, RunDir
from slurmkit.core.runs.events import EventLog
from slurmkit.core.runs.history import Action, Attempt, Decision, End, Outcome, Progress
from slurmkit.core.runs.lease import Superseded
from slurmkit.core.runs.pod import EXIT_REPLACE, Pod
from slurmkit.core.waits import scaled

_RELAUNCH_DELAY_S = 3


def supervise(workload: Workload, run_dir: Path | None = None) -> int:
    """Run the workload until it finishes, fails or needs another allocation. Returns an exit code."""
    if not (pod := Pod.take_from_environment()):
        allocation = Allocation.current()
        return _supervise_on(SlurmBackend(allocation) if allocation else LocalBackend(), workload, run_dir)
    workload = startup.settle(pod, workload)
    if run_dir is None:
        raise UsageError("a pod needs --run-dir", "Apply what `slurmkit render kubernetes` prints.")
    if pod.index:
        return Relay(pod, RunDir(run_dir.resolve()), workload).run()
    return _supervise_on(KubernetesBackend(pod), workload, run_dir)


def _supervise_on(backend: Backend, workload: Workload, run_dir: Path | None) -> int:
    interruptions = Interruptions(backend)
    try:
        with on_end.after_errors(workload, interruptions, run_dir):
            return _hold_run(interruptions, workload, run_dir)
    except Exception:
        backend.expect_failure()
        raise


def _hold_run(interruptions: Interruptions, workload: Workload, run_dir: Path | None) -> int:
    backend = interruptions.backend
    if backend.leaves_at_once(bool(workload.mirror)):
        return 0
    # Outside a queue, starting again costs nothing, so a person is told at once.
    wait = interruptions.wait if backend.in_slurm else lambda _: False
    try:
        if not (workload.freeze and run_dir and RunDir(run_dir).code.exists()):  # The original may be gone.
            workload.check()
        check_container(workload, run_dir, in_slurm=backend.in_slurm)
        check_allocation(backend, workload)
        run = open_run(workload, run_dir, backend, wait)
        own_copy.switch_to_copy(run)
        if workload.freeze:
            require_frozen_code(run, workload)
        if (me := backend.owner(run, interruptions.wait)) is None:
            return EXIT_REPLACE
        previous = disk_space.once_there_is_room(run, lambda: owners.claim(run, me), wait)
    except (UsageError, disk_space.Unwritable) as error:
        if backend.tries_another_node(error.message):
            return 0
        raise
    interruptions.run = run
    predecessors.announce(run)
    with backend.holding(run, workload, me, previous) as came_back:
        supervisor, decision = _Supervisor(run, workload, interruptions, me), None
        try:
            with mirrored(run, workload, interruptions, me) as restore, contextlib.closing(supervisor.crew):
                decision = supervisor.run(came_back, restore)
        except Superseded as error:  # The job, its queue entry and the run are the later attempt's now.
            say(f"{error.message}. Its ranks are ended, and this supervisor leaves")
            return EXIT_REPLACE
        except disk_space.Unwritable as error:
            if not backend.tries_another_node(error.message):
                raise
            decision = Decision(Action.REQUEUE)
            return backend.leave(decision, Outcome(End.NOT_LAUNCHED))
        except CheckpointError as error:
            if not interruptions.is_coming_back():
                raise
            say(error.message)  # A fetch from the mirror was cut short.
            decision = Decision(Action.REQUEUE)
            return backend.leave(decision, Outcome(End.NOT_LAUNCHED))
        finally:
            supervisor.keepers.close()
            if decision is None or decision.action != Action.REQUEUE:
                owners.release(run, me)
        return supervisor.conclude(decision)


class _Supervisor:
    def __init__(
        self, run: RunDir, workload: Workload, interruptions: Interruptions, me: owners.Owner
    ) -> None:
        self.run_dir, self.workload, self.interruptions, self.me = run, workload, interruptions, me
        self.backend = interruptions.backend
        self.history = history.read_history(run)
        self._inherited = len(self.history)  # The attempts of earlier allocations.
        self.trials = Trials(run, workload, me, interruptions)
        self.standby: AttemptDriver | None = None
        self.resumable = bool(workload.job.resumable)
        self.env = {**os.environ, **hub_cache.job_environment(os.environ, in_slurm=self.backend.in_slurm)}
        self.crew = Crew(self.backend, run, workload, self.env)
        self.keepers = Keepers(run, workload, interruptions, self.env, me)

    def run(self, came_back: bool, restore: Callable[[], None]) -> Decision:
        say(f"run directory: {self.run_dir.path}")
        self.interruptions.look()
        if verdict := self._take_over(came_back):
            return verdict
        while True:
            restore()
            roll_back_if_asked(self.run_dir)
            self._take_up_restarts()
            self._attempt()
            decision = self._decide()
            if decision.action == Action.RESTART:
                self.interruptions.clear()  # First, as the keepers may take long enough for a new warning.
            self.keepers.follow(self.history[-1])
            if decision.action != Action.RESTART:
                self._dismiss_standby()
                self.crew.close()
                return self._requeue(decision) if decision.action == Action.REQUEUE else decision
            say(f"restarting{' inside this allocation' * self.backend.in_slurm}{_because(decision)}")
            if self._last.end == End.NOT_LAUNCHED:
                self.interruptions.wait(scaled(_RELAUNCH_DELAY_S))

    @property
    def _last(self) -> Outcome:
        return self.history[-1].outcome or Outcome(End.VANISHED)

    def _last_folder(self) -> AttemptDir:
        """A supervisor that has been replaced must not write in its successor's attempt."""
        folder = self.run_dir.attempts()[-1]
        owners.require_newest(self.run_dir, self.me)
        return folder

    def _take_over(self, came_back: bool) -> Decision | None:
        """Close what the previous supervisor left open. Returns a decision if nothing is to be launched."""
        if not self.history:
            return None
        folder, last = self.run_dir.attempts()[-1], self.history[-1]
        if last.outcome is None:
            self._end(Outcome(End.VANISHED, "the last attempt's supervisor was killed, or its node died"))
        if last.reopened:
            return None
        if self._last.end == End.FINISHED:
            say("this run has already finished; `slurmkit resume` can extend it")
            return Decision(Action.FINISH)
        if came_back and last.decision is None:
            decision = self._decide()
            return decision if decision.action in (Action.FAIL, Action.STOP) else None
        if came_back and last.decision and last.decision.rerun_expected:
            return self._record(replace(last.decision, rerun_expected=False))
        was_final = last.decision is not None and last.decision.action in (Action.FAIL, Action.STOP)
        if came_back and was_final and self.backend.replaces_nodes:
            return last.decision  # The pod that decided so was killed before it could end the job.
        if not came_back or (last.decision and last.decision.action not in (Action.REQUEUE, Action.RESTART)):
            history.record_reopening(folder)
            self.history[-1] = replace(self.history[-1], reopened=True)
        return None

    def _take_up_restarts(self) -> None:
        if self.trials.take_up(self.history):
            self._dismiss_standby()  # It has the earlier code.
            self.keepers.empty()
        self.workload = self.trials.workload
        self.env.update(self.trials.variables)

    def _attempt(self) -> None:
        run, earlier = self.run_dir, list(self.history)
        good_ends = sum(
            bool(one.outcome and one.outcome.end in (End.PAUSED, End.FINISHED)) for one in earlier
        )
        runtime_s = sum(one.progress.runtime_s for one in earlier)
        saved = next((one.progress.saved_step for one in reversed(earlier) if one.progress.saved_step), None)
        has_trained = any(one.progress.used_loop for one in earlier)
        owners.require_newest(run, self.me)
        folder = disk_space.once_there_is_room(run, run.new_attempt, self.interruptions.wait)
        self.crew.prepare(folder, earlier)
        plan = AttemptPlan(
            run=run,
            folder=folder,
            workload=with_resume_args(self.workload, earlier),
            env=self.env,
            for_ranks={
                "failures": len(earlier) - good_ends,
                "runtime_s": runtime_s,
                "saved_step": saved,
                "has_trained": has_trained,
                "keepers": self.keepers.job,
                "guard": guard_against_starting_over(self.workload, earlier),
                "most_steps": SMOKE_STEPS if self.workload.smoke else None,
                "size": (size := self.crew.size(earlier)) and asdict(size),
            },
            resumes=lambda progress: policy.resumes([*earlier, Attempt(None, progress)], self._situation()),
            needs_run=has_trained or self.resumable,
            overhear=self.keepers.hear,
            has_spare=self.crew.has_spare,
            would_replace=self.crew.would_replace,
        )
        disk_space.set_aside(run)
        try:
            refusal = refuse_bad_nodes(plan.folder, self.interruptions) if self.workload.check_nodes else None
            if refusal:
                self._dismiss_standby()  # It was meant for this attempt's folder.
            outcome, progress = refusal or self._launch(plan)
        except SlurmError as error:
            outcome, progress = Outcome(End.NOT_LAUNCHED, error.message), Progress()
        if outcome.end == End.NOT_LAUNCHED and not outcome.warning:  # It may have had no driver to note one.
            outcome = replace(outcome, warning=self.interruptions.warning)
        plan.folder.require_current()
        self.history.append(replace(history.read_attempt(plan.folder), progress=progress))
        outcome = policy.unless_loop_was_missed(outcome, progress, earlier)
        self._end(self.trials.judge(outcome, progress, plan.folder.number))

    def _launch(self, plan: AttemptPlan) -> tuple[Outcome, Progress]:
        def start_standby(before: Mapping[str, str]) -> None:
            if any(
                one.outcome and one.outcome.cause == "host-oom" for one in self.history[self._inherited :]
            ):
                return
            workload = with_resume_args(self.workload, [Attempt(None, Progress(step=1))])
            following = replace(plan, folder=plan.folder.successor, workload=workload, before=before)
            with contextlib.suppress(SlurmError):
                self.standby = AttemptDriver(following, self.interruptions)

        if standby := self.standby:
            is_unguarded = plan.for_ranks["guard"] and not standby.plan.for_ranks["guard"]
            is_outdated = is_unguarded or standby.plan.workload != plan.workload
            if is_outdated or standby.state.phase != Phase.STANDING_BY:
                self._dismiss_standby()
        (store := Store(self.run_dir.path)).refresh()
        generation = store.lineage().generation
        identity = self.backend.identity() | ({"idle": idle} if (idle := self.crew.idle) else {})
        EventLog(plan.folder.events).write("start", **identity, generation=generation)
        with tracked(self.workload.trackers, plan.folder, self.interruptions):
            driver, self.standby = self.standby or AttemptDriver(plan, self.interruptions), None
            driver.plan = plan
            return driver.run(self.trials.keep, start_standby)

    def _dismiss_standby(self) -> None:
        if self.standby:  # Its srun would wait in vain for a dead node.
            self.standby.close(patience_s=0.5 if self._last.end == End.NODE_LOST else 2)
        self.standby = None

    def _end(self, outcome: Outcome) -> None:
        self.history[-1] = replace(self.history[-1], outcome=outcome)
        disk_space.give_back(self.run_dir)
        history.record_end(self._last_folder(), outcome, self.history[-1].progress)
        say(outcome.detail)

    def _situation(self) -> Situation:
        backend, job = self.backend, self.interruptions.job
        return Situation(
            state=backend.state(job, self.interruptions.ending),
            in_pods=backend.replaces_nodes,
            in_slurm=backend.in_slurm,
            can_requeue=job.requeueable if job else backend.in_slurm and os.getenv("ENVIRONMENT") == "BATCH",
            seconds_left=self.interruptions.clock.end - time.time(),
            node_count=len(backend.nodes),
            max_restarts=self.workload.max_restarts,
            resumes_by_itself=bool(self.workload.forward_signal or self.workload.job.resume_args),
            resumable=self.resumable,
            reserve=self.crew.reserve,
        )

    def _decide(self) -> Decision:
        if self._last.end != End.FINISHED:
            self.interruptions.look()
        with self.crew.unchanging():
            situation = self._situation()
            decision = policy.decide(self.history, situation)
            if decision.action == Action.RESTART and self.crew.regroup(self.history, decision):
                self._dismiss_standby()
        final = decision.action in (Action.FAIL, Action.STOP)
        slurm_requeues = situation.in_slurm and situation.state in (JobState.REQUEUED, JobState.PREEMPTED)
        return self._record(replace(decision, rerun_expected=final and slurm_requeues))

    def _record(self, decision: Decision) -> Decision:
        self.history[-1] = replace(self.history[-1], decision=decision)
        history.record_decision(self._last_folder(), decision)
        return decision

    def _requeue(self, decision: Decision) -> Decision:
        owners.require_newest(self.run_dir, self.me)
        state = self.backend.requeue(self.run_dir, self.history, SHORT_WAIT_S if self.workload.mirror else 0)
        if state == JobState.REQUEUED:
            return decision
        if state == JobState.CANCELLED:
            return self._record(history.CANCELLED)
        return self._record(Decision(Action.PAUSE, "Slurm did not requeue the job"))

    def conclude(self, decision: Decision) -> int:
        cause = None
        if decision.action == Action.FAIL:
            say(f"failed: {self._last.detail}{_because(decision)}")
            cause = explain_failure(self.run_dir)
        elif decision.action in (Action.PAUSE, Action.STOP):
            state = "paused" if decision.action == Action.PAUSE else "stopped"
            say(f"{state}{_because(decision)}. Continue with {self.backend.how_to_continue(self.run_dir)}")
        on_end.after_decision(self.workload, self.interruptions, self.history[-1], decision, cause)
        return self.backend.leave(decision, self._last)


def _because(decision: Decision) -> str:
    return f"; {decision.reason}" if decision.reason else ""
