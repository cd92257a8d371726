"""The node agent: one on each node for one attempt. It runs the ranks, reports, and decides nothing."""

import contextlib
import math
import os
import queue
import select
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from slurmkit.compute.agent import standby_room
from slurmkit.compute.agent.onlooker import Onlooker
from slurmkit.compute.agent.output import OutputPump
from slurmkit.compute.agent.ranks import Ranks
from slurmkit.compute.agent.resource_meter import Meter
from slurmkit.compute.agent.setup import Preparation, Unfit
from slurmkit.compute.agent.warm_up import warm_up
from slurmkit.compute.node import machine, processes
from slurmkit.compute.node.compile_cache import CompileCache, cache_key
from slurmkit.compute.node.launchers import Layout
from slurmkit.compute.protocol import orders, reports
from slurmkit.compute.protocol.message import VERSION, Message
from slurmkit.compute.protocol.wire import SUPERVISOR_GONE_S, encode_report, read_orders, write_all
from slurmkit.core.config.workload import Workload
from slurmkit.core.errors import NodeCannotWrite, RunUnseen, SlurmkitError, say
from slurmkit.core.files import from_fields, read_json, write_json
from slurmkit.core.rank.agent_link import LinkDir
from slurmkit.core.rank.signals import INTERRUPTS
from slurmkit.core.runs.directory import AttemptDir
from slurmkit.core.units import format_duration
from slurmkit.core.waits import scaled

HEARTBEAT_S = 1.0
_TICK_S = 0.25
_SUSPENDED_S = 3
_SUPERVISOR_LATE_S = 15
_LATE_FOLDER_S = 10


class Agent:
    def __init__(self, is_head: bool) -> None:
        self.name = machine.name()
        self.is_head = is_head
        self.inbox: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self.stderr_lock = threading.Lock()
        self.ranks: Ranks | None = None
        self.onlooker: Onlooker | None = None
        self.pump: OutputPump | None = None
        self.cache: CompileCache | None = None
        self.preparation: Preparation | None = None
        self.halt_at = math.inf
        self.attempt: AttemptDir | None = None
        self.forwarded = False
        self.completed = False
        self.orphaned = False  # The agent itself has killed its ranks, so their ends are no news.
        self._port_token: object = None
        self.wakeup, self._wake = os.pipe()

    def report(self, report: reports.Report) -> None:
        with self.stderr_lock:
            write_all(2, encode_report(report.as_json()))

    def run(self) -> None:
        processes.adopt_orphans()
        for number in INTERRUPTS:
            signal.signal(
                number, lambda number, _: self.inbox.put(reports.Signal(node=self.name, number=number))
            )
        _in_background(self._read_orders)
        _in_background(self._beat)
        try:
            self._say_hello(reports.Hello)
            self._serve()
        except Exception as error:
            self._report_own_error(error)
        finally:
            self._leave()

    def _report_own_error(self, error: Exception) -> None:
        if not isinstance(error, OSError | SlurmkitError):
            say(f"the agent on {self.name} has failed:\n{traceback.format_exc()}")
        kind = "NodeError" if isinstance(error, OSError) else type(error).__name__
        message = getattr(error, "message", f"slurmkit's agent failed: {error}")
        types = f"{kind} SlurmkitError"
        self.report(
            reports.Raised(node=self.name, rank=None, t=time.time(), error_types=types, message=message)
        )

    def _say_hello(self, kind: type[reports.Hello], versions: dict[str, str] | None = None) -> None:
        self.gpus = machine.gpu_names()
        given = machine.gpu_count_from_slurm() if "SLURM_JOB_ID" in os.environ else len(self.gpus)
        port, self._port_token = machine.reserve_port() if self.is_head else (None, None)
        hello = kind(
            node=self.name,
            protocol=VERSION,
            host=os.uname().nodename,
            gpus=given,
            visible_gpus=len(self.gpus),
            gpu_ids=os.environ.get("CUDA_VISIBLE_DEVICES"),
            gpu_name=self.gpus[0] if self.gpus else None,
            port=port,
            versions=versions,
        )
        self.report(hello)

    def _read_orders(self) -> None:
        for order in read_orders(self._gives_up_on_supervisor):
            self.inbox.put(order)
            os.write(self._wake, b".")
        self.inbox.put(orders.Halt(grace_s=0))  # The supervisor is gone.
        os.write(self._wake, b".")

    def _gives_up_on_supervisor(self, silent_s: int) -> bool:
        if self.attempt is None:  # srun passes on nothing until the last node has started.
            return False
        late = silent_s > scaled(_SUPERVISOR_LATE_S)
        gone = silent_s > scaled(SUPERVISOR_GONE_S, at_least=10 * HEARTBEAT_S)
        if gone or (late and self.attempt.has_been_ended()):
            self.orphaned = True
            processes.kill_descendants()  # At once, as the main thread may be stuck on a report.
            say(f"{self.name} no longer hears from the supervisor, and has ended its ranks")
        return self.orphaned

    def _serve(self) -> None:
        while time.monotonic() < self.halt_at:
            watched = [self.wakeup, *([self.ranks.messages] if self.ranks else [])]
            if self.wakeup in select.select(watched, [], [], _TICK_S)[0]:
                os.read(self.wakeup, 1 << 10)
            while not self.inbox.empty():
                self._obey(self.inbox.get())
            if self.ranks:
                self._forward_warning(self.ranks)
                news = list(self.ranks.news())
                if self.orphaned:
                    return
                for report in news:
                    self.report(report)
                if self.attempt and any(isinstance(report, reports.ExpectsLoop) for report in news):
                    _await_run(self.attempt.path.parents[1])
                # The agent stays until all nodes are through: its launcher may host the others' store.
                if not self.ranks.unfinished and not self.completed:
                    self.completed = True
                    self.report(reports.Completed(node=self.name))
            if self.halt_at < math.inf and (self.completed or not self.ranks):
                return

    def _obey(self, message: Message) -> None:
        match message:
            case reports.Signal():
                self.report(message)
            case orders.Prepare():
                _in_background(self._prepare, message)
            case orders.WarmUp():
                _in_background(warm_up, message)
            case orders.Start():
                self._start(message)
            case orders.Halt():
                self.halt_at = min(self.halt_at, time.monotonic() + message.grace_s)
            case orders.Look():
                _in_background(self._look_for, Path(message.path)).join(2)  # The file system may hang.
            case orders.Go() if self.ranks:
                self.oom_kills = machine.oom_kills()  # Those so far belong to the attempt before.
                if self.cache:
                    self.cache.remove_locks()
                self.ranks.go(message.for_ranks)
            case orders.Pause() if self.ranks:
                self.ranks.folder.raise_flag(self.ranks.folder.pause)
            case orders.Terminate() if self.ranks:
                self.ranks.terminate()
            case orders.DumpStacks() if self.ranks:
                _in_background(self._dump_stacks, self.ranks, message.name)
            case orders.ShareCache() if self.cache and self.is_head:
                _in_background(self.cache.publish)

    def _look_for(self, path: Path) -> None:
        depth = sum(os.access(part, os.F_OK) for part in (path, *path.parents))
        self.report(reports.Seen(node=self.name, depth=depth))

    def _prepare(self, order: orders.Prepare) -> None:
        """The ranks start when every node has said that it is prepared, and so wait for none."""
        workload, began = from_fields(Workload, order.workload), time.monotonic()
        try:
            pump = OutputPump(AttemptDir(Path(order.attempt)).log(self.name), self.stderr_lock)
            self.preparation = Preparation(workload, pump)
            versions = self.preparation.run(order.versions)
        except Unfit as error:
            self.report(reports.Unfit(node=self.name, message=str(error), code=error.code))
        except Exception as error:  # Whatever it is, the supervisor must not be left waiting.
            self.report(reports.Unfit(node=self.name, message=f"the node could not be prepared: {error}"))
        else:
            if workload.setup and self.is_head:
                say(f"setup took {format_duration(time.monotonic() - began)} on {self.name}")
            self._say_hello(reports.Prepared, versions)

    def _start(self, order: orders.Start) -> None:
        self.attempt = attempt = AttemptDir(Path(order.attempt))
        if order.needs_run:
            _await_run(attempt.path.parents[1])
        self.oom_kills = machine.oom_kills()
        layout, workload = from_fields(Layout, order.layout), from_fields(Workload, order.workload)
        if order.before is not None and (why := standby_room.refusal(workload, layout.slots[self.name])):
            self.report(reports.NoRoom(node=self.name, why=why))  # They start, as a Go may be on its way.
        before = (order.before or {}).get(self.name)
        threads = max(1, machine.cpu_count() // layout.slots[self.name])
        defaults = {"PYTHONUNBUFFERED": "1", "OMP_NUM_THREADS": str(threads)}
        defaults |= layout.gloo_default(self.name)
        try:
            gpu = self.gpus[0] if self.gpus else ""
            self.cache = CompileCache(cache_key(order.versions, gpu, workload.container), _cache_of(before))
            defaults |= self.cache.variables()
        except OSError as error:
            say(
                f"warning: {self.name} has no room for compile caches, which keep their usual places: {error}"
            )
        self.pump = OutputPump(attempt.log(self.name), self.stderr_lock)
        ranks = Ranks(workload, layout, self.name)
        about = {"attempt": order.attempt, "before": before, "cache": self.cache and str(self.cache.folder)}
        ranks.start(defaults, self.pump, order.merge_streams, **about, **order.for_ranks)
        self.pump.start()
        self.meter = Meter(ranks.folder, attempt, self.report)
        self.meter.start(bool(self.gpus), self.is_head)
        self.ranks, self.onlooker = ranks, Onlooker(ranks)
        _in_background(self.onlooker.watch)
        self.report(reports.Linked(node=self.name, folder=str(ranks.folder.path)))
        if ranks.are_held:
            _in_background(self._give_way, ranks)

    def _give_way(self, ranks: Ranks) -> None:
        if why := standby_room.await_shortage(lambda: ranks.are_held):
            self.report(reports.NoRoom(node=self.name, why=why))

    def _forward_warning(self, ranks: Ranks) -> None:
        name = ranks.workload.forward_signal
        if name and ranks.folder.pause.exists() and ranks.forward(signal.Signals[f"SIG{name}"]):
            if not self.forwarded:
                self.report(reports.Forwarded(node=self.name))
            self.forwarded = True

    def _beat(self) -> None:
        """In its own thread: silence must mean that the node is gone, and not that the agent is busy."""
        while True:
            slept_at = time.monotonic()
            time.sleep(HEARTBEAT_S)
            if self.is_head and (stopped_s := time.monotonic() - slept_at - HEARTBEAT_S) > _SUSPENDED_S:
                self.report(reports.Suspended(node=self.name, t=time.time(), seconds=round(stopped_s, 3)))
            pulses = self.ranks.pulses() if self.ranks else []
            beat = reports.Beat(
                node=self.name,
                beats=(beats := sum(pulse.beats for pulse in pulses)),
                output=self.pump.bytes_seen if self.pump else 0,
                step=max((pulse.step for pulse in pulses), default=0),
                longest_step_s=max((pulse.longest_step_s for pulse in pulses), default=0),
                stages=sorted({(pulse.stage, pulse.timeout_s) for pulse in pulses}),
                plights=self.onlooker.plights(beats) if self.onlooker else None,
            )
            self.report(beat)

    def _dump_stacks(self, ranks: Ranks, name: str) -> None:
        assert self.attempt
        with contextlib.suppress(OSError):
            self.attempt.stacks(name).mkdir(parents=True, exist_ok=True)
            write_json(self.attempt.stacks(name) / f"{self.name}.json", ranks.stacks())
        self.report(reports.Stacks(node=self.name, name=name))

    def _leave(self) -> None:
        try:
            stuck = processes.kill_descendants()
        except ModuleNotFoundError:  # An image without psutil, which has been reported.
            stuck = []
        if self.preparation:
            self.preparation.close()
        step = oom_kills = 0
        if self.ranks and self.pump:
            oom_kills = max(0, machine.oom_kills() - self.oom_kills)
            step = self.ranks.last_step()
            self.meter.close()
            self.pump.close()
            self.ranks.close()
        if self.cache and self.is_head and self.completed:
            self.cache.publish()
        self.report(reports.Done(node=self.name, step=step, stuck=len(stuck), oom_kills=oom_kills))


def _in_background(work: Callable[..., object], *arguments: Any) -> threading.Thread:
    (thread := threading.Thread(target=work, args=arguments, daemon=True)).start()
    return thread


def _cache_of(link_folder: str | None) -> Path | None:
    launch = read_json(LinkDir(Path(link_folder)).launch) if link_folder else None
    return Path(launch["cache"]) if launch and launch["cache"] else None


def _await_run(path: Path) -> None:
    deadline = time.monotonic() + scaled(_LATE_FOLDER_S)
    while not os.access(path, os.F_OK):
        if time.monotonic() > deadline:
            raise RunUnseen(f"the run directory {path} does not exist. All nodes must share its storage")
        time.sleep(_TICK_S)
    if os.statvfs(path).f_flag & os.ST_RDONLY:
        raise NodeCannotWrite(f"this node cannot write in {path}: its mount is read-only")


if __name__ == "__main__":
    Agent(is_head=sys.argv[1] == machine.name()).run()
