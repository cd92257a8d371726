"""Whether two nodes reach each other, and how fast. It needs no torch, so it takes a moment."""

import socket
import time

from slurmkit.compute.check.order import Order, Reporter

_PATIENCE_S = 10
_BURST_BYTES = 1 << 21
_BURSTS = 8
_LONGEST_S = 1


def check_pair(report: Reporter, order: Order) -> None:
    head, other = order.gpus
    patience_s = min(_PATIENCE_S, order.timeout_s)
    try:
        connect = _accept if report.node == head else _dial
        with connect(order, patience_s) as connection:
            connection.settimeout(patience_s)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            for sender in order.gpus:
                if sender == report.node:
                    report.metric("tcp_gb_s", _send(connection))
                else:
                    _receive(connection)
    except OSError as error:
        report.problem(
            f"no connection with {other if report.node == head else head}: {error.strerror or error}"
        )


def _accept(order: Order, patience_s: float) -> socket.socket:
    both = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    with socket.create_server(("", order.port), family=family, dualstack_ipv6=both) as server:
        server.settimeout(patience_s)
        return server.accept()[0]


def _dial(order: Order, patience_s: float) -> socket.socket:
    deadline = time.monotonic() + patience_s
    while True:
        try:
            return socket.create_connection((order.address, order.port), patience_s)
        except ConnectionRefusedError:  # The head is not listening yet.
            if time.monotonic() > deadline:
                raise
            time.sleep(0.05)


def _send(connection: socket.socket) -> float:
    """The GB/s of the fastest burst. Each starts with 1, and a 0 ends them."""
    burst = b"\1" * _BURST_BYTES
    times: list[float] = []
    while len(times) < _BURSTS and sum(times) < _LONGEST_S:
        began = time.perf_counter()
        connection.sendall(burst)
        _read(connection, 1)
        times.append(time.perf_counter() - began)
    connection.sendall(b"\0")
    return _BURST_BYTES / min(times) / 1e9


def _receive(connection: socket.socket) -> None:
    while _read(connection, 1) != b"\0":
        _read(connection, _BURST_BYTES - 1)
        connection.sendall(b"\1")


def _read(connection: socket.socket, size: int) -> bytes:
    """Returns the last piece only."""
    while piece := connection.recv(size):
        if not (size := size - len(piece)):
            return piece
    raise ConnectionError("the other side closed it")
