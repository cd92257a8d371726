"""Saves steps 1 to 3, and kills itself just before the Nth change to the disk of the last save."""

import os
import signal
import sys
import traceback

import torch

import slurmkit


class Counter:
    value = 0

    def state_dict(self):
        return {"value": self.value, "bulk": torch.full([1000], self.value)}

    def load_state_dict(self, state):
        self.value = state["value"]


def train(folder, changes_allowed):
    def before_change(event, arguments):
        nonlocal changes_allowed
        changes = event in ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir", "shutil.rmtree")
        if changes and counter.value == 3 and (changes_allowed := changes_allowed - 1) < 0:
            os.kill(os.getpid(), signal.SIGKILL)

    counter = Counter()
    sys.addaudithook(before_change)
    with slurmkit.Loop(extra={"counter": counter}, keep=1, directory=folder) as loop:
        for step in loop.steps(3):
            counter.value = step
            loop.save()


def in_child(work, *arguments):
    if (pid := os.fork()) == 0:
        try:
            work(*arguments)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def resume(folder):
    with slurmkit.Loop(extra={"counter": (counter := Counter())}, keep=1, directory=folder) as loop:
        print(loop.step, counter.value, end=" ")
        for step in loop.steps(4):
            counter.value = step
    print(*sorted(os.listdir(f"{folder}/checkpoints")), flush=True)  # noqa: PTH208


slurmkit.Loop  # noqa: B018  Imported once, for all the children.
for stage in range(200):
    code = in_child(train, f"stage-{stage}", stage)
    assert code in (0, -signal.SIGKILL) and in_child(resume, f"stage-{stage}") == 0
    if code == 0:
        break
