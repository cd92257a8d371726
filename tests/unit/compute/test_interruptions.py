"""Which warnings outlast an attempt, and which signals may not undo one another."""

import os
import signal

import pytest

from slurmkit.compute.backends.base import LocalBackend
from slurmkit.compute.backends.interruptions import Interruptions
from slurmkit.core.rank.signals import INTERRUPTS


@pytest.fixture
def interruptions():
    handlers = {number: signal.getsignal(number) for number in INTERRUPTS}
    yield Interruptions(LocalBackend())
    for number, handler in handlers.items():
        signal.signal(number, handler)


@pytest.mark.parametrize(("warning", "left"), [("signal", None), ("time-limit", None), ("stop", "stop")])
def test_only_an_order_to_leave_outlasts_a_restart(interruptions, warning, left):
    interruptions.warn(warning)
    interruptions.clear()
    assert interruptions.warning == left


def test_the_term_that_follows_stop_now_does_not_make_it_wait_again(interruptions):
    interruptions.stop(now=True)
    os.kill(os.getpid(), signal.SIGTERM)
    interruptions.loop.run_until(lambda: interruptions.ending)
    assert interruptions.impatient
