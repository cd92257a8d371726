"""The keeper: one on each node, until the allocation ends. It holds snapshots, and decides nothing."""

import contextlib
import signal
import threading
import time
from dataclasses import asdict
from pathlib import Path

from slurmkit.compute.keeper.server import Server
from slurmkit.compute.keeper.shelf import Shelf
from slurmkit.compute.node import machine
from slurmkit.compute.protocol import orders, reports
from slurmkit.compute.protocol.wire import SUPERVISOR_GONE_S, encode_report, read_orders, write_all
from slurmkit.core.checkpoints.memory.channel import local_address
from slurmkit.core.checkpoints.stale_views import refresh
from slurmkit.core.files import write_json
from slurmkit.core.rank.signals import INTERRUPTS
from slurmkit.core.room import WATCH_EVERY_S, await_shortage
from slurmkit.core.waits import scaled


def main() -> None:
    for number in INTERRUPTS:
        signal.signal(number, signal.SIG_IGN)  # Slurm's warnings are for the ranks.
    shelf = Shelf()
    for order in read_orders(lambda silent_s: silent_s > scaled(SUPERVISOR_GONE_S, at_least=60)):
        match order:
            case orders.Keep():
                server = Server(shelf, local_address(order.job, machine.name()), bytes.fromhex(order.key))
                threading.Thread(target=_give_way, args=(shelf, server), daemon=True).start()
            case orders.WriteOut():
                threading.Thread(target=_write_out, args=(shelf, order), daemon=True).start()


def _give_way(shelf: Shelf, server: Server) -> None:
    """Drop everything when the job nears its memory limit, before the kernel kills a rank."""
    while True:
        if await_shortage(margin_bytes=0, matters=shelf.size_bytes):
            shelf.keep_only([])
            server.tell_of_shortage()
        time.sleep(WATCH_EVERY_S)


def _write_out(shelf: Shelf, order: orders.WriteOut) -> None:
    node, folder, problem = machine.name(), Path(order.folder), ""
    _report(reports.WritingOut(node=node))
    try:
        if order.id in shelf.steps():
            refresh(folder.parent, [folder.name])
            with contextlib.suppress(FileExistsError):
                write_json(folder / order.record_file, asdict(shelf.record(order.id)), exclusive=True)
            shelf.write_out(order.id, folder)
    except OSError as error:
        problem = str(error)
    _report(reports.WroteOut(node=node, problem=problem))


def _report(report: reports.Report) -> None:
    write_all(2, encode_report(report.as_json()))


if __name__ == "__main__":
    main()
