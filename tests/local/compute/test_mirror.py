"""Real runs with a mirror: a folder by default, and MinIO in the full suite."""

import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

import psutil
import pytest
from support import SLURMKIT, slurmkit, wait_for
from support.mirrors import (  # noqa: F401
    KEY_ID,
    SECRET,
    folder_url,
    minio,
    mirrored_steps,
    new_run,
    no_cloud,
    save,
)
from support.runs import TRAIN, LocalRun, events, fired, is_alive, results, status, undisturbed

from slurmkit.core.checkpoints.mirror import storage
from slurmkit.core.checkpoints.mirror.remote import Remote
from slurmkit.login.runs.mirror import push

# ruff: noqa: F811 - pytest finds fixtures by name.
full = pytest.mark.full


def uploader(run):
    children = psutil.Process(run.process.pid).children()
    return next((child for child in children if "follow" in child.cmdline()), None)


def sync(*options, expect=0):
    return json.loads(slurmkit("checkpoints", "run", *options, "--json", expect=expect).stdout)


def test_a_run_goes_on_from_the_mirror_after_a_purge_and_a_crash():
    with LocalRun("--mirror", folder_url(), TRAIN, "--keep", 1, "--fault", "5:block") as run:
        rank = fired("5-block.1", run.log)
        wait_for(lambda: mirrored_steps() == [4], run.log)
        child = uploader(run)
        for number in (signal.SIGTERM, signal.SIGUSR1):
            child.send_signal(number)
        shutil.rmtree("run/checkpoints")
        os.kill(rank, signal.SIGKILL)
        run.wait()
        assert "step 8 is in the mirror" in run.log() and "uploader has ended" not in run.log()
    assert [event["step"] for event in events("restore")] == [0, 4]
    assert results() == undisturbed(1)
    assert mirrored_steps() == [8] and not is_alive(child.pid)
    shutil.rmtree("run/checkpoints")
    assert (sync("--pull")["copied"], sync("--push")["steps"]) == ([8], [8])


def test_a_lost_run_fails_with_its_reason_and_starts_no_rank():
    Path("train.py").write_text("open('started', 'w')")
    save(new_run(folder_url()), 3)
    shutil.rmtree("run/checkpoints")
    said = slurmkit("run", "--run-dir", "run", "--mirror", folder_url(), "train.py", expect=1).stderr
    assert "had saved step 3" in said and "Traceback" not in said
    assert status()["state"] == "failed" and "had saved step 3" in slurmkit("status", "run").stdout
    assert not Path("started").exists()


@full
def test_a_stop_during_a_fetch_is_told_as_a_stop():
    Path("train.py").touch()
    save(new_run(url := "s3://bucket/unserved"), 3)
    shutil.rmtree("run/checkpoints")
    tell = '--on-end=echo "$SLURMKIT_END_STATE $SLURMKIT_END_CAUSE" >>told'
    with LocalRun("--mirror", url, tell, "train.py") as run:
        wait_for(lambda: "The run needs it" in run.log(), run.log)
        slurmkit("stop", "run")
        run.wait(expect=1)
    assert (status()["state"], Path("told").read_text()) == ("stopped", "stopped stop\n")


@pytest.mark.parametrize("command", ["run", "submit"])
def test_credentials_in_the_url_are_refused_before_anything_is_written(command):
    said = slurmkit(command, "--mirror", "s3://id:hush@bucket/x", TRAIN, expect=2).stderr
    assert "has credentials" in said and "hush" not in said
    assert not list(Path().iterdir())


@full
def test_an_upload_to_a_server_that_stopped_reading_is_given_up(no_cloud, monkeypatch):
    no_cloud.listen()
    monkeypatch.setattr(storage, "_STALLED_S", 0.2)
    Path("file").write_bytes(bytes(20 << 20))
    with pytest.raises(storage.MirrorUnavailable, match="took no data"):
        storage.Storage("s3://bucket").upload(Path("file"), "file")


@full
def test_a_hanging_server_holds_up_neither_training_nor_a_pause(no_cloud):
    no_cloud.listen()
    with LocalRun("--mirror", "s3://bucket/x", TRAIN, "--fault", "5:await-warning") as run:
        fired("5-await-warning.1", run.log)
        child = uploader(run)
        run.process.terminate()
        run.wait(75)
        assert "the mirror may lack step 5" in run.log()
    assert not is_alive(child.pid)


@full
def test_the_uploader_is_replaced_and_ends_with_its_supervisor():
    with LocalRun("--mirror", folder_url(), TRAIN, "--fault", "3:block") as run:
        fired("3-block.1", run.log)
        (first := uploader(run)).kill()
        wait_for(lambda: "uploader has ended" in run.log(), run.log)
        second = wait_for(lambda: uploader(run), run.log)
    assert second.pid != first.pid
    wait_for(lambda: not is_alive(second.pid), "the uploader's end")


@full
def test_a_server_killed_in_mid_upload_leaves_nothing_that_looks_whole(minio):
    run = new_run(minio.url)
    save(run, 1, keep=1)
    remote = Remote(push(run).url)
    for step, retried in [(2, True), (3, False)]:
        save(run, step, keep=1, size=400 << 20)
        with subprocess.Popen([SLURMKIT, "checkpoints", "run", "--push"], stderr=subprocess.PIPE) as pushing:
            wait_for(minio.parts_on_disk, "the first part")
            minio.kill()
            assert b"cannot use the mirror" in pushing.communicate()[1] and pushing.returncode == 1
        minio.start()
        assert [copy.step for copy in remote.complete()] == [step - 1]
        assert minio.parts_on_disk()
        if not retried:
            save(run, 4, keep=1, size=40 << 20)
        assert sync("--push")["steps"] == [2 if retried else 4]
        assert not minio.parts_on_disk()
    assert all("/step-4-" in key or key.endswith("/run.json") for key in minio.names())
    shutil.rmtree("run/checkpoints")
    assert sync("--pull")["copied"] == [4]
    slurmkit("checkpoints", "run", "--verify")


@full
def test_deepspeed_trains_through_an_outage_and_resumes_bit_for_bit(minio):
    script = ("--framework", "deepspeed", "--padding", 40 << 20)
    command = ("--procs-per-node", 2, "--mirror", minio.url, TRAIN, *script, "--fault", "5:await-warning")
    minio.kill()
    with LocalRun(*command) as run:
        fired("5-await-warning.1", run.log)
        wait_for(lambda: "Training goes on" in run.log(), run.log)
        minio.start()
        wait_for(lambda: "the mirror works again" in run.log(), run.log)
        assert run.log().count("cannot use the mirror") == 1
        run.process.send_signal(signal.SIGUSR1)
        run.wait(75)
    shutil.rmtree("run/checkpoints")
    minio.kill()
    said = slurmkit("run", "--run-dir", "run", *command, expect=1).stderr
    assert "--pull" in said and len(events("restore")) == 1
    minio.start()
    slurmkit("run", "--run-dir", "run", *command)
    assert [event["step"] for event in events("restore")] == [0, events("pause")[0]["step"]]
    assert results() == undisturbed(2, *script)
    written = b"".join(path.read_bytes() for path in Path().rglob("*") if path.is_file())
    assert SECRET.encode() not in written and KEY_ID.encode() not in written


@full
def test_wrong_credentials_and_a_missing_bucket_are_named(minio, monkeypatch):
    save(new_run("s3://absent/x"), 1)
    assert "bucket does not exist" in slurmkit("checkpoints", "run", "--push", expect=1).stderr
    with pytest.raises(storage.MirrorUnavailable):
        storage.Storage("s3://absent/x").folders()
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hush-hush")
    said = slurmkit("checkpoints", "run", "--push", expect=1).stderr
    assert "signature" in said and "hush" not in said
