"""Diagnosis of plain logs: recorded ones, and lines for what no test machine can be made to do."""

# ruff: noqa: E501  Log lines are kept whole.

import bz2
import gzip
import json
import lzma
import re
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st
from support import REPO
from support.failures import CASES, LOGS

from slurmkit.analysis.diagnosis.causes import signatures
from slurmkit.analysis.diagnosis.verdict import diagnose_logs
from slurmkit.analysis.logs import reader
from slurmkit.analysis.logs.reader import LogFile
from slurmkit.cli import main
from slurmkit.core.accounting import Account, parse_accounts
from slurmkit.core.errors import UsageError

OOM = (
    "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. GPU 3 has a total capacity of "
    "79.15 GiB of which 1.20 GiB is free. Of the allocated memory 70.00 GiB is allocated by PyTorch, and "
    "7.50 GiB is reserved by PyTorch but unallocated."
)
TIMEOUT = (
    "[rank0]:[E205 16:13:52.1 ProcessGroupNCCL.cpp:616] [Rank 0] Watchdog caught collective operation timeout: "
    "WorkNCCL(SeqNum=7, OpType=ALLREDUCE, NumelIn=1, NumelOut=1, Timeout(ms)=600000) ran for 600012 milliseconds"
)
TOO_MANY = "HfHubHTTPError: 429 Client Error: Too Many Requests for url: https://huggingface.co"
JIT = "Using /scratch/ext/py311_cu124 as PyTorch extensions root..."
PEER = "RuntimeError: [gloo/transport/tcp/pair.cc:534] Connection closed by peer [10.0.0.2]:4012"


def ended(why=""):
    return f"slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2026-02-05T16:20:00 {why and why + ' '}***\n"


def traceback(error, prefix="", inside=None):
    lines = ["Traceback (most recent call last):", '  File "/p/train.py", line 9, in main', "    work()"]
    lines += [f'  File "/venv/site-packages/{inside}", line 1, in f', "    raise error"] * bool(inside)
    lines += [error]
    return "".join(f"{prefix}{line}\n" for line in lines)


def steps(count, first=1):
    return "".join(f"step {number} loss 2.{number}\n" for number in range(first, first + count))


def diagnosed(*texts, account=None):
    paths = [Path(f"{number}.log") for number in range(len(texts))]
    for path, text in zip(paths, texts, strict=True):
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return diagnose_logs([LogFile(path) for path in paths], account)


@pytest.mark.parametrize("name", CASES)
def test_recorded_failures(name):
    case, found = CASES[name], diagnose_logs([LogFile(LOGS / f"{name}.log")])
    assert found.cause == case.cause
    assert case.fix in (found.fix or "")
    assert case.rank in (None, found.rank) and case.node in (None, found.node)
    assert bool(found.evidence) == bool(case.cause)


def test_a_cuda_oom_recorded_on_an_h200():
    found = diagnose_logs([LogFile(LOGS / "gpu-oom.log")])
    assert found.cause == "gpu-oom" and 'plain.py", line 4' in found.evidence[0]
    assert found.fix.startswith("It wanted 610.35 GiB with 139.03 GiB of 139.80 GiB free. Lower the batch")


LINES = [
    ("time-limit", "[2026-02-05T16:20:00.002] error: *** JOB 7 ON n1 CANCELLED AT 2026-02-05T16:20:00 DUE TO TIME LIMIT ***", "--time"),
    ("preempted", "Reason:   Evicted", ""),
    ("host-oom", "slurmstepd: error: Detected 1 oom_kill event in StepId=7.0.", "--mem"),
    ("host-oom", "slurmstepd: error: Detected 2 oom-kill event(s) in StepId=7.batch.", ""),
    ("host-oom", "srun: error: n3: task 2: Out Of Memory", ""),
    ("host-oom", "      Reason:       OOMKilled", ""),
    ("killed", "[ERROR] [launch.py:325] ['python', 'train.py'] exits with return code = -9", "nothing here proves"),
    ("killed", traceback("RuntimeError: DataLoader worker (pid 3) is killed by signal: Killed. "), ""),
    ("killed", "srun: error: n1: task 0: Exited with exit code 137", "`dmesg` on n1"),
    ("gpu-oom", traceback(OOM), "2.00 GiB with 1.20 GiB of 79.15 GiB free. PyTorch held 7.50 GiB"),
    ("gpu-fault", traceback("RuntimeError: CUDA error: uncorrectable ECC error encountered", "gpu07: "), "=gpu07,"),
    ("gpu-fault", "Feb  5 16:03:52 gpu07 kernel: NVRM: Xid (PCI:0000:3b:00): 79, GPU has fallen off the bus.", "=gpu07,"),
    ("gpu-binding", traceback("torch.distributed.DistBackendError: NCCL error in: x.cpp:1, invalid usage") + "Last error:\nDuplicate GPU detected : rank 1 and rank 0 both on CUDA device 1b000", ""),
    ("gpu-binding", traceback("RuntimeError: CUDA error: invalid device ordinal"), ""),
    ("gpu-binding", traceback("ValueError: No slot '2' specified on host 'localhost'"), ""),
    ("no-gpu", traceback("RuntimeError: No CUDA GPUs are available"), "login node"),
    ("no-gpu", traceback("RuntimeError: Found no NVIDIA driver on your system."), ""),
    ("unhandled-signal", "srun: error: n1: task 0: Exited with exit code 140", ""),
    ("rendezvous", traceback("torch.distributed.elastic.rendezvous.api.RendezvousTimeoutError"), ""),
    ("no-rank", traceback("KeyError: 'RANK'"), ""),
    ("no-rank", traceback("ModuleNotFoundError: No module named 'mpi4py'"), ""),
    ("network-interface", "n1:7:7 [0] bootstrap.cc:45 NCCL WARN Bootstrap : no socket interface found", "NCCL_SOCKET_IFNAME"),
    ("network-interface", "n1:7:7 [0] NCCL WARN socketStartConnect: Connect to 172.17.0.1<4011> failed : x", "172.17.0.1"),
    ("locked-memory", "n1:7:9 [0] NCCL WARN Call to ibv_reg_mr failed with error Cannot allocate memory", "ulimit -l"),
    ("collective-timeout", TIMEOUT, "10 min 00 s in ALLREDUCE"),
    ("offline-miss", traceback("ConnectionError: Couldn't reach 'org/data' on the Hub (OfflineModeIsEnabled)"), "--dataset org/data"),
    ("offline-miss", traceback("ValueError: Couldn't find cache for org/data for config 'en'"), "--dataset org/data"),
    ("hub-access", traceback("OSError: Cannot access gated repo for url https://huggingface.co/org/big/resolve/main/x."), "prefetch org/big"),
    ("hub-access", traceback("HTTPError: 429 Client Error: Too Many Requests"), ""),
    ("disk-full", traceback("OSError: [Errno 122] Disk quota exceeded: '/home/u/x'"), "/home/u/x"),
    ("shared-memory", "ERROR: Unexpected bus error encountered in worker. This might be caused by insufficient shared memory (shm).", ""),
    ("file-system", traceback("OSError: [Errno 116] Stale file handle"), ""),
    ("file-system", traceback("OSError: [Errno 38] Function not implemented"), ""),
    ("torn-checkpoint", traceback("ValueError: Can't find a valid checkpoint at out/checkpoint-9"), "out/checkpoint-9"),
    ("cuda-toolkit", traceback("MissingCUDAException: CUDA_HOME does not exist, unable to compile CUDA op(s)"), ""),
    ("cuda-toolkit", traceback("Exception: Installed CUDA version 11.8 does not match the version torch was compiled with 12.4, unable"), "CUDA 12.4"),
    ("jit-lock", JIT, "/scratch/ext/py311_cu124"),
    ("inherited-env", "srun: error: CPU binding outside of job step allocation, allocated CPUs are: 0x1.", ""),
    ("ssh", traceback("RuntimeError: launcher 'pdsh' not installed."), ""),
    ("ssh", traceback("RuntimeError: Using hostfile at h but host=n1 was not reachable via ssh."), ""),
    ("environment", "CondaError: Run 'conda init' before 'conda activate'", ""),
    ("environment", "/var/spool/slurmd/job7/slurm_script: line 9: torchrun: command not found", "find torchrun"),
    ("python-error", traceback("mylib.Oops: no"), "Oops at /p/train.py:9"),
    ("python-error", '  File "/p/t.py", line 3\n    def f(:\n          ^\nSyntaxError: invalid syntax\n', "SyntaxError at /p/t.py:3"),
    ("cancelled", ended().replace(":00 ", ":00+01:00 "), ""),
    ("host-oom", "Feb  5 16:03:52 n7 kernel: Memory cgroup out of memory: Killed process 123 (python)", ""),
    ("killed", "+ exit 137", ""),
    ("killed", "Command exited with code 137", ""),
    ("killed", "Killed\n", ""),
    ("killed", traceback("torch.multiprocessing.spawn.ProcessExitedException: process 0 terminated with signal SIGKILL"), ""),
    ("segfault", traceback("subprocess.CalledProcessError: Command 'x' died with <Signals.SIGSEGV: 11>."), ""),
    ("unhandled-signal", "Job exited with code 138", ""),
    ("gpu-oom", "CUDA out of memory. Tried to allocate 20.00 MiB (GPU 0; 39.59 GiB total capacity; 10.19 MiB free; 37.9 GiB reserved)", "10.19 MiB of 39.59 GiB"),
    ("port-in-use", traceback("RuntimeError: Address already in use"), ""),
    ("offline-miss", traceback("OSError: We couldn't connect to the hub, and it looks like gpt2 is not the path to a directory"), "prefetch gpt2"),
    ("offline-miss", traceback("OfflineModeIsEnabled: Cannot reach https://huggingface.co/api/models/org/m: offline mode is enabled."), "prefetch org/m"),
    ("offline-miss", traceback("OfflineModeIsEnabled: Cannot reach https://huggingface.co/api/datasets/org/d/revision/main: offline mode"), "--dataset org/d"),
    ("hub-access", traceback(f"{TOO_MANY}/api/datasets/org/d/tree/main"), "prefetch --dataset org/d`"),
    ("hub-access", traceback(f"{TOO_MANY}/gpt2/resolve/main/x") + "\nThe above exception was the direct cause of\n\n" + traceback("OSError: We couldn't connect to it"), "prefetch gpt2`"),
    ("environment", "CommandNotFoundError: Your shell has not been properly configured to use 'conda activate'.", "conda.sh"),
    ("environment", "python: can't open file '/p/t.py': [Errno 2] No such file or directory", "could not open /p/t.py."),
    ("node-failure", "srun: error: Node failure on n4", "--exclude=n4"),
    ("task-launch", "srun: error: Task launch for StepId=7.0 failed on node n3: Invalid job credential", "--exclude=n3"),
    ("slurm-unreachable", "srun: error: Unable to confirm allocation for job 7: Socket timed out on send/recv operation", "scontrol ping"),
    ("request-refused", "sbatch: error: Batch job submission failed: Invalid qos specification", "slurmkit partitions"),
    ("step-size", "srun: error: Unable to create step for job 7: Memory specification can not be satisfied", "#SBATCH"),
    ("step-waits", "srun: Job 7 step creation temporarily disabled, retrying\n" + ended("DUE TO TIME LIMIT"), "--overlap"),
    ("unkillable", "error: *** STEP 7.0 STEPD TERMINATED ON n2 AT 2026-02-05T16:20:00 DUE TO JOB NOT ENDING WITH SIGNALS ***", "--exclude=n2"),
    ("missing-log-folder", "slurmstepd: error: Could not open stdout file /p/logs/7.out: No such file or directory", "before sbatch"),
    ("mpi", "*** An error occurred in MPI_Init_thread", "--mpi=list"),
    ("container", "srun: error: task 0 launch failed: x\nerror: pyxis:     [ERROR] URL x returned error code: 403", "answered with error code: 403"),
    ("process-limit", traceback("OSError: [Errno 24] Too many open files"), "ulimit -n"),
    ("gpu-unavailable", traceback("RuntimeError: Error 802: system not yet initialized", "n5: "), "fabric manager"),
    ("gpu-driver", "UserWarning: The NVIDIA driver on your system is too old\n" + traceback("RuntimeError: No CUDA GPUs are available"), "nvidia-smi"),
    ("gpu-model", traceback("RuntimeError: HIP error: invalid device function"), "PYTORCH_ROCM_ARCH"),
    ("gpu-assert", "a.cu:9: f: block: [1,0,0], thread: [2,0,0] Assertion `i < n` failed.\n" + traceback("RuntimeError: CUDA error: CUBLAS_STATUS_NOT_INITIALIZED"), "token id"),
    ("gpu-crash", "Memory access fault by GPU node-4 on address 0x10", "CUDA_LAUNCH_BLOCKING"),
    ("gpu-links", "transport/p2p.cc:9 NCCL WARN Cuda failure 'invalid argument'\n" + traceback("DistBackendError: ncclUnhandledCudaError"), "--gpus-per-node"),
    ("gpu-error", traceback("RuntimeError: cuDNN error: CUDNN_STATUS_INTERNAL_ERROR"), "LD_LIBRARY_PATH"),
    ("fabric-setup", "n1:7:9 [0] NCCL WARN Call to ibv_modify_qp failed\n" + traceback("DistBackendError: ncclSystemError"), "NCCL_IB_HCA"),
    ("fabric", "NCCL WARN NET/IB: Got completion from peer 10.0.0.9<1> with status=12\n" + traceback("DistBackendError: remote process exited") + "ncclRemoteError: no answer", "was 10.0.0.9."),
    ("fabric", "NCCL WARN NET/OFI Request 0x1 completed with error. RC: 5. Error: UNDELIVERABLE", "Slingshot"),
    ("collective-mismatch", traceback("RuntimeError: Detected mismatch between collectives on ranks."), "DETAIL"),
    ("nccl-error", traceback("DistBackendError: NCCL error in: x.cpp:1, internal error"), "NCCL_DEBUG"),
    ("hub-name", traceback("OSError: org/typo is not a local folder and is not a valid model identifier"), "spelling"),
    ("no-internet", traceback("urllib.error.URLError: <urlopen error [Errno 101] Network is unreachable>"), "https_proxy"),
    ("tracker-login", traceback("wandb.errors.UsageError: api_key not configured (no-tty)."), "wandb login"),
    ("file-system", "MIOpen Error: sqlite_db.cpp:1: Internal error while accessing SQLite database", "MIOPEN_USER_DB_PATH"),
    ("save-failed", traceback("RuntimeError: PytorchStreamWriter failed writing file data/3"), "df -h"),
    ("weights-only", traceback("_pickle.UnpicklingError: Weights only load failed."), "weights_only=False"),
    ("checkpoint-mismatch", traceback("RuntimeError: Error(s) in loading state_dict for Net:"), "`module.`"),
    ("world-size", traceback("Exception: The checkpoint being loaded used a DP world size of 8 but the current world size is 4."), "with 8 ranks"),
    ("file-access", traceback("PermissionError: [Errno 13] Permission denied: '/data/a'", inside="PIL/Image.py"), "Check /data/a from"),
    ("bad-data", traceback("OSError: image file is truncated", inside="PIL/ImageFile.py"), "fetch it again"),
    ("batch-size", traceback("AssertionError: Check batch related parameters. 32 != 4 * 2 * 1"), "to 8"),
    ("deepspeed-config", traceback("ValidationError: 1 validation error for DeepSpeedZeroConfig"), '"auto"'),
    ("extension-build", traceback("RuntimeError: Error building extension 'fused_adam'"), "ds_report"),
    ("binary-mismatch", traceback("ImportError: /venv/fast.so: undefined symbol: _ZN3c10"), "Reinstall"),
    ("versions", traceback("TypeError: Maker.__init__() got an unexpected keyword argument 'a'", inside="lib/x.py"), "pip check"),
    ("python-error", traceback("TypeError: Net.forward() got an unexpected keyword argument 'a'", inside="torch/nn/x.py"), "Check the call"),
    ("unused-parameters", traceback("RuntimeError: Expected to have finished reduction in the prior iteration"), "find_unused"),
    ("usage", "train.py: error: unrecognized arguments: --rate 1", "--help"),
    ("environment", "/.singularity.d/actions/exec: 9: exec: torchrun: not found", "find torchrun"),
    ("no-gpu", traceback("ImportError: libcuda.so.1: cannot open shared object file"), "--nv"),
    ("started-over", traceback("RuntimeError: the script started over from step 0"), "--resume-args"),
    ("bus-error", "E0301 10:00:09.1 41 api.py:869] failed (exitcode: -7) local_rank: 1", "/dev/shm"),
    ("diverged", traceback("Exception: Current loss scale already at minimum"), "learning rate"),
    ("environment", "./go.sh: 行 4: torchrun: 未找到命令", ""),
    ("killed", "/var/spool/job7/slurm_script: Zeile 9: 4012 Getötet   python t.py", ""),
    ("nccl-error", "n1:7:9 [0] NCCL INFO group.cc:9 -> 2 [Async thread]", "NCCL_DEBUG"),
    ("rendezvous", "[W1 socket.cpp:1] The IPv4 network addresses of (hed, 2000) cannot be retrieved\n" + ended("DUE TO TIME LIMIT"), "(hed, 2000)"),
    ("fabric-setup", "n1:7:9 [0] NCCL WARN NET/OFI fi_getinfo call failed", "fi_info"),
    ("gpu-misuse", traceback("RuntimeError: Cannot re-initialize CUDA in forked subprocess."), "A forked process"),
    ("gpu-misuse", traceback("RuntimeError: HIP error: operation not permitted when stream is capturing"), "CUDA graph"),
    ("no-gpu", "  what():  HIP error: hipErrorNoDevice", ""),
    ("gpu-binding", traceback("AssertionError: Invalid device id"), ""),
    ("torn-checkpoint", traceback("RuntimeError: storage has wrong byte size: expected 8 got 4"), ""),
    ("torn-checkpoint", traceback(r"UnpicklingError: invalid load key, '\x00'.", inside="torch/serialization.py"), ""),
    ("not-a-checkpoint", traceback("UnpicklingError: invalid load key, 'v'.", inside="torch/serialization.py"), "Git LFS"),
    ("checkpoint-mismatch", traceback("AttributeError: Can't get attribute 'Net' on <module '__main__'>", inside="torch/serialization.py"), "pickled Net"),
    ("file-access", traceback("RuntimeError: Parent directory out does not exist.", inside="torch/serialization.py"), ""),
    ("hub-access", traceback("HfHubHTTPError: (Request ID: 1)") + "\n429 Too Many Requests for url: https://huggingface.co/a/b/resolve/main/x", "prefetch a/b"),
    ("hub-access", f"{TOO_MANY}/a/b/resolve/main/x\n" + traceback("OSError: We couldn't connect to it"), "prefetch a/b"),
    ("offline-miss", traceback("IncompleteSnapshotError: 2 file(s) are missing"), "prefetch"),
    ("slurm-unreachable", "sbatch: error: Batch job submission failed: Unexpected message received", ""),
    ("binary-mismatch", traceback("RuntimeError: DeepSpeed ops were compiled and installed with a different version"), ""),
    ("extension-build", traceback("ImportError: No module named 'cpu_adam'"), "ds_report"),
    ("python-error", traceback("ImportError: cannot import name 'fit' from 'mine.loop'"), ""),
    ("python-error", traceback("RuntimeError: each element in list of batch should be of equal size", inside="torch/collate.py"), "Check the call"),
    ("python-error", "ValueError: gave up after retrying\n", ""),
    ("usage", "t.py: error: one of --a and --b is needed\n" + "Cores: 4\n" * 9, ""),
    ("time-limit", "State: TIMEOUT (exit code 0)", ""),
    ("hang", "slurmkit: hang: no progress", "--hang-timeout"),
    ("worker-died", "RuntimeError: DataLoader worker (pid(s) 7) exited unexpectedly", "num_workers=0"),
]  # fmt: skip


@pytest.mark.parametrize(("cause", "text", "fix"), LINES, ids=[line[0] for line in LINES])
def test_signatures(cause, text, fix):
    found = diagnosed(steps(5) + text)
    assert found.cause == cause
    assert fix in found.fix


def test_every_cause_that_a_log_can_show_has_a_case():
    shown = {
        name for name, row in signatures().causes.items() if row.patterns or row.raised_in or row.last_line
    }
    assert shown <= {cause for cause, _, _ in LINES}


def test_every_cause_is_documented():
    documented = set(re.findall(r"(?m)^\| `([a-z-]+)` \|", (REPO / "docs/reference/causes.md").read_text()))
    assert documented >= set(signatures().causes)


HEALTHY = {
    "noise": "libnccl-net.so: cannot open shared object file\nSetting OMP_NUM_THREADS environment variable\n"
    "Unable to find hostfile\n[W socket.cpp] The hostname of the client socket cannot be retrieved.\n"
    + steps(2),
    "requeued": steps(5)
    + ended("DUE TO JOB REQUEUE")
    + traceback("SignalException: Process 7 got signal: 15"),
    "requeued and killed": steps(5) + ended("DUE TO JOB REQUEUE") + "srun: error: n1: task 0: Killed\n",
    "came back": steps(5) + ended("DUE TO PREEMPTION") + traceback(PEER) + steps(5),
    "caught": traceback(OOM) + "trying a smaller batch\n" + steps(3),
    "long ago": traceback(OOM) + steps(9000),
    "retried": "WARNING: 429 Client Error, retrying in 2 s\n",
    "tool missing": "line 3: nvidia-smi: command not found\n" + steps(1),
    "at exit": steps(5) + "Exception ignored in: <function Pool.__del__>\n" + traceback("TypeError: none"),
    "finished": traceback("ValueError: logged") + "Training completed\n",
    "compiled": f"{JIT}\nLoading extension module cpu_adam...\n",
    "prose": steps(3) + "sample: the Evicted tenants of Xid street\n--foo and --bar are mutually exclusive\n",
    "traced by set -x": "+ grep -q 'CUDA out of memory' old.log\n",
    "counted in epochs": "line 1: module: command not found\nEpoch 1/3 loss=0.52\n",
    "another agent is the host": "[E socket.cpp:462] The server socket has failed to listen on any\n"
    + steps(1),
    "an error that was logged": "ValueError: skipped a record\nERROR: one bad shard\n" + "working\n" * 50,
    "a fallback to sockets": "n1:7:7 [0] NCCL WARN NET/OFI aws-ofi-nccl initialization failed\n",
    "an option that Pyxis ignores": "srun: error: pyxis: ignoring --container-mounts because of x\n",
    "a near match of CUDA": "Installed CUDA version 12.1 does not match 12.4 but the APIs are compatible, accepting\n",
    "a metric": "MeanAbsoluteError: 0.3\n",
    "a skipped file": "skipping a.jpg: image file is truncated\n",
    "a good exit": steps(2) + "Training exited with code 0\nExit code: 0\n",
    "Slurm's grumbling": "slurmstepd: error: couldn't chdir to `/x': No such file: going to /tmp instead\n",
    "a second try": "srun: error: n1: task 0: Exited with exit code 1\n" + steps(5) + "Training completed\n",
    "NCCL's shutdown": "n1:7:9 [0] NCCL INFO misc/socket.cc:47 -> 3\nn1:7:9 [0] NCCL INFO Ring 0 : 1 -> 2\n",
    "a monitor that the script ends": "slurm_script: line 9: 4012 Terminated  nvidia-smi -l\n",
    "a missing locale": "slurm_script: line 2: warning: setlocale: LC_ALL: cannot change locale\n",
    "a script's name": "job.sh: epoch 3 done\njob.sh: rank 0: starting\nUsage: 3 GiB\nError: 0.25\n",
    "a sample": steps(3) + "sample: then a Bus error came\nTraining completed\n",
    "empty": "",
}


@pytest.mark.parametrize("text", HEALTHY.values(), ids=HEALTHY)
def test_healthy_logs(text):
    assert not diagnosed(text).evidence
    assert str(diagnosed(text + steps(3) + "Training completed\n")) == "nothing found"


@pytest.mark.parametrize(
    ("text", "state", "verdict"),
    [
        ("", None, "no verdict"),
        (steps(3), None, "no verdict"),
        ("Training completed\n" + steps(3), None, "no verdict"),
        (steps(3), "RUNNING", "no verdict"),
        (steps(3), "COMPLETED", "nothing found"),
        ("", "BOOT_FAIL", "node-failure"),
        ("", "DEADLINE", "exit-code"),
    ],
)
def test_only_a_proper_end_is_worded_as_healthy(text, state, verdict):
    assert str(diagnosed(text, account=state and Account("7", state))).startswith(verdict)


@pytest.mark.parametrize(
    "failure",
    [
        traceback("KeyError: 1").replace("in main", "in <module>"),
        "slurm_script: line 9: 4012 Killed   python t.py\nsaving\n",
        "python: can't open file '/p/t.py': [Errno 2] No such file or directory\n",
        "t.py: error: unrecognized arguments: --rate\n",
        "terminate called without an active exception\n",
    ],
)
def test_a_batch_scripts_last_echo_hides_no_failure(failure):
    assert diagnosed(f"{steps(5)}{failure}Training completed\n").evidence


ORDER = {
    "an echo comes first": (traceback(PEER, "[rank0]: ") + traceback(OOM, "[rank3]: "), "gpu-oom", 3),
    "a timeout follows": (traceback("KeyError: 1", "[rank2]: ") + TIMEOUT, "python-error", 2),
    "a timeout is printed first": (f"{TIMEOUT}\n" + traceback(OOM, "[rank3]: "), "gpu-oom", 3),
    "others hang until the limit": (traceback(OOM, "3: ") + ended("DUE TO TIME LIMIT"), "gpu-oom", 3),
    "the limit breaks things": (ended("DUE TO TIME LIMIT") + traceback("OSError: gone"), "time-limit", None),
    "a dead node times others out": (f"{TIMEOUT}\n" + ended("DUE TO NODE FAILURE"), "node-failure", None),
    "the OOM kill is announced last": ("srun: error: n1: task 5: Killed\n" + ended() + "Detected 1 oom_kill event", "host-oom", None),
    "the next attempt fails": (ended("DUE TO PREEMPTION") + traceback("ValueError: Can't find a valid checkpoint"), "torn-checkpoint", None),
    "an earlier attempt failed": (traceback(OOM) + steps(5) + ended("DUE TO TIME LIMIT"), "time-limit", None),
    "a peer's output lags": (traceback(OOM, "[rank1]: ") + steps(5) + traceback(PEER, "[rank0]: "), "gpu-oom", 1),
    "a lock until the limit": (f"{JIT}\n" + ended("DUE TO TIME LIMIT"), "jit-lock", None),
    "a harmless miss": ("line 2: module: command not found\n" + traceback("KeyError: 1"), "python-error", None),
    "the signal is seen first": ("Terminated\nsrun: forcing job termination\n" + ended(), "cancelled", None),
    "the user gives up": (traceback(OOM) + ended(), "gpu-oom", None),
    "a fragment in source code": (traceback("KeyError: 1").replace("work()", "check('CUDA out of memory')"), "python-error", None),
    "a warning at every step": ("".join(f"WARNING Stale file handle\n{steps(1, n)}" for n in range(99)) + traceback("OSError: Stale file handle"), "file-system", None),
    "a warning comes just before": ("WARNING: slow tokenizer\n" + traceback("KeyError: 1"), "python-error", None),
    "a traceback is cut short": ("[rank0]: Traceback (most recent call last):\n" + traceback(OOM, "[rank1]: "), "gpu-oom", 1),
    "echoes alone": (traceback(PEER) + "srun: Job step aborted", None, None),
}  # fmt: skip


@pytest.mark.parametrize(("text", "cause", "rank"), ORDER.values(), ids=ORDER)
def test_the_first_real_cause_wins(text, cause, rank):
    found = diagnosed(steps(5) + text)
    assert (found.cause, found.rank) == (cause, rank)
    assert found.evidence


UNEXPLAINED = {
    "srun": ("", "srun: error: Something new went wrong"),
    "an abort": ("", "terminate called after throwing an instance of 'std::logic_error'"),
    "a launcher": ("", "E0301 10:00:09.1 41 api.py:869] failed (exitcode: 3) local_rank: 1"),
    "the script's own report": ("", "Training exited with code 2"),
    "a last complaint": ("", "2026-02-05 16:03:52 ERROR the shard index is unreadable"),
    "an exception behind a label": ("", "(Worker pid=7) KeyError: 'labels'"),
    "an abort behind a bar": ("", " 4%|  | 4/99 [00:01<00:09]terminate called without an active exception"),
    "an exception with an odd name": ("", "conf.errors.MissingValue: model.size"),
    "a complaint, then an exit": ("srun: error: n1: task 0: Exited with exit code 1", "[ERROR] no shards"),
    "plain words, then an exit": ("srun: error: n1: task 0: Exited with exit code 1", "give me a config"),
    "a cheerful batch script": ("Training completed", "srun: error: n1: task 0: Exited with exit code 1"),
    "a traceback in JSON": ("", json.dumps({"stack": traceback("KeyError: 1")})),
    "an abort, then a last redraw": (" 4%|  | 4/99 [00:01<00:09]", "terminate called recursively"),
    "an interrupt, then the site's epilogue": ("Cores: 4\n" * 9, "KeyboardInterrupt"),
    "the site's epilogue": ("Cores: 4\n" * 9, "State: FAILED (exit code 1)"),
    "torchrun's mere warning": ("", "W0301 10:00:09.1 41 api.py:9] Sending process 7 closing signal SIGTERM"),
    "a shell in Finnish": ("", "/var/spool/job7/slurm_script: rivi 4: srun: komentoa ei löydy"),
    "a shell in French": ("", "./go.sh: ligne 4\N{NO-BREAK SPACE}: ./t.py: Permission non accordée"),
    "a shell in Chinese": ("", "go.sh: 第 4 行\N{FULLWIDTH COLON} cd: data: 没有那个文件或目录"),
    "a shell in Japanese": ("", "go.sh: 4 行: 4012 中止 python t.py"),
    "an abort cancels the step": (ended().replace("JOB", "STEP"), "Fatal Python error: Aborted"),
}


@pytest.mark.parametrize(("after", "sign"), UNEXPLAINED.values(), ids=UNEXPLAINED)
def test_a_failure_with_no_known_cause_is_still_a_failure(after, sign):
    found = diagnosed(f"{steps(5)}{sign}\n{after}")
    assert (found.cause, found.confidence, found.blame) == (None, "low", None)
    assert sign in found.evidence


def test_an_exception_counts_without_its_heading():
    whole = traceback("KeyError: 1", "[rank2]: ").splitlines(True)
    assert diagnosed("".join(whole[1:])).fix == "Fix the KeyError at /p/train.py:9."
    found = diagnosed(steps(2) + whole[-1])
    assert (found.rank, found.confidence, found.blame) == (2, "low", None)
    assert "Fix the" not in found.fix


def test_an_exception_inside_a_library_is_not_laid_on_the_script():
    found = diagnosed(traceback("RuntimeError: something odd", inside="torch/x.py"))
    assert (found.cause, found.confidence, found.blame) == ("library-error", "low", None)
    assert found.fix.startswith("torch raised the RuntimeError at /venv/site-packages/torch/x.py:1, under")
    assert [line.split('"')[1] for line in found.evidence if "File" in line] == [
        "/p/train.py",
        "/venv/site-packages/torch/x.py",
    ]


@pytest.mark.parametrize(
    ("text", "cause", "confidence"),
    [
        (traceback("KeyError: 1"), "python-error", "high"),
        (traceback("RuntimeError: from native code"), "python-error", "medium"),
        (traceback("RuntimeError: mat1 and mat2 shapes cannot be multiplied", inside="torch/nn/linear.py"), "python-error", "medium"),
        (traceback("EOFError: Ran out of input", inside="torch/serialization.py"), "torn-checkpoint", "high"),
        (traceback("EOFError: Ran out of input", inside="other/pipes.py"), "library-error", "low"),
        (traceback("KeyError: Caught KeyError in DataLoader worker process 0.", inside="torch/_utils.py") + "Original " + traceback("KeyError: 1"), "python-error", "high"),
        ("╭── Traceback (most recent call last) ──╮\n│ /p/t.py:3 in main │\n╰──╯\nKeyError: 1", "python-error", "high"),
        ("Killed\n", "killed", "medium"),
    ],
)  # fmt: skip
def test_how_sure_the_verdict_is(text, cause, confidence):
    found = diagnosed(text).as_json()
    assert (found["cause"], found["confidence"]) == (cause, confidence)


@pytest.mark.parametrize(
    ("last", "advice"),
    [
        ("2026-02-05 13:20:00 Training completed", "Training had ended 3 h 00 min before that"),
        ("{'train_runtime': 5.0}", "Training had ended before that"),
        ("2026-02-05 16:19:00 Training completed", "Raise --time"),
        ("2026-02-05 14:05:00 step 9 loss 2.1", "printed nothing for 2 h 15 min"),
        ("2026-02-05 14:19:30 step 9 loss 2.1", "Raise --time"),  # Another time zone.
    ],
)
def test_more_time_is_advised_only_for_a_job_that_was_at_work(last, advice):
    found = diagnosed(f"{steps(5)}{last}\n{ended('DUE TO TIME LIMIT')}")
    assert found.cause == "time-limit" and advice in found.fix
    assert ("Raise --time" in found.fix) == (advice == "Raise --time")


@pytest.mark.parametrize(
    ("prefix", "rank", "node"),
    [
        ("worker: ", None, "worker"),
        ("10.0.0.2: ", None, "10.0.0.2"),
        ("GPU-A: [rank3]: ", 3, "GPU-A"),
        ("[16:03:52] [rank3]: ", 3, None),
        ("Feb 05 16:03:52 ", None, None),
        ("3: 2026-02-05 16:03:52 ", 3, None),
        ("[1,3]<stderr>:", None, None),
    ],
)
def test_a_traceback_is_read_behind_any_prefix(prefix, rank, node):
    found = diagnosed(traceback("KeyError: 1", prefix))
    assert (found.fix, found.rank, found.node) == ("Fix the KeyError at /p/train.py:9.", rank, node)


def test_the_cause_may_be_in_another_file():
    assert diagnosed(traceback(PEER), steps(3), traceback(OOM, "[rank9]: ")).source == "2.log:1"


@given(st.permutations([0, 1, 2] * 4), st.sampled_from(["[rank{}]: ", "{}: ", "{}| ", "n7: [rank{}]: "]))
def test_interleaved_ranks_are_told_apart(order, label):
    errors = [PEER, "KeyError: 'labels'", PEER]
    lines = [iter(traceback(error, label.format(rank)).splitlines(True)) for rank, error in enumerate(errors)]
    found = diagnosed("".join(next(lines[rank]) for rank in order))
    assert (found.cause, found.rank, found.fix) == ("python-error", 1, "Fix the KeyError at /p/train.py:9.")


FORMS = {
    "gzip": gzip.compress,
    "torn gzip": lambda data: gzip.compress(data)[:-12],
    "bzip2": bz2.compress,
    "xz": lzma.compress,
    "CRLF": lambda data: data.replace(b"\n", b"\r\n"),
    "BOM": lambda data: data.decode().encode("utf-8-sig"),
    "invalid UTF-8": lambda data: b"\xff\x00\x80 caf\xe9\n" + data.replace(b"step", b"\xc3step"),
    "colours": lambda data: data.replace(b"KeyError", b"\x1b[1;35mKeyError\x1b[0m").replace(
        b"\n", b"\x1b[0m\n"
    ),
    "timestamps": lambda data: re.sub(rb"(?m)^(?=.)", b"2026-02-05T16:03:52.123456789Z ", data),
    "progress bar": lambda data: data.replace(
        b"1: [rank1]: Trace", b"\r 4%|  | 4/99 [00:01<00:09]1: [rank1]: Trace"
    ),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_logs_as_they_really_come(form):
    found = diagnosed(form((LOGS / "python-error.log").read_bytes()))
    assert (found.cause, found.rank, found.node) == ("python-error", 1, "n2")
    assert found.evidence[-1].endswith("[rank1]: KeyError: 'labels'")


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_log_in_utf_16_is_refused_with_the_way_out(pack):
    with pytest.raises(UsageError, match="iconv -f UTF-16"):
        diagnosed(pack("KeyError: 'labels'\n".encode("utf-16")))


@pytest.mark.parametrize("size", [300, 701, 2048])
def test_where_a_log_is_cut_into_chunks_does_not_matter(size, monkeypatch):
    text = steps(300) + traceback(OOM, "[rank4]: ") + "chatter\n" * 3000
    whole = diagnosed(text)
    pieces = lambda log: (text.encode()[at : at + size] for at in range(0, len(text), size))  # noqa: E731
    monkeypatch.setattr(reader.LogFile, "_blocks", pieces)
    assert diagnosed(text) == whole
    assert whole.source == "0.log:301"


@given(
    st.lists(
        st.one_of(st.binary(max_size=30), st.sampled_from([line[1].encode() for line in LINES])), max_size=6
    )
)
def test_any_bytes_give_a_printable_answer(pieces):
    assert not re.search(r"[\x00-\x08\x1b]", str(diagnosed(b"log " + b"".join(pieces))))


def test_secrets_stay_out_of_the_evidence():
    assert "hf_" not in str(diagnosed(traceback(f"ValueError: bad token hf_{'a' * 34}")))


def test_accounting_adds_the_jobs_own_numbers():
    rows = [
        "7|FAILED|1:0|100|200|90|n[1-2]|cpu=8,gres/gpu=4,mem=64G,node=2||u|j|/w|sbatch -o o/%x-%j.out j.sh -o a.bin",
        "7.0|OUT_OF_MEMORY|0:125|100|200||n[1-2]||33030144K||python||",
    ]
    (account,) = parse_accounts("\n".join(rows).replace("|", "\x1f"))
    assert account.outputs == ("/w/o/j-7.out",)
    found = diagnosed("srun: error: n2: task 1: Killed\n", account=account)
    assert (found.cause, found.node) == ("host-oom", "n2")
    assert "MaxRSS was 31.5 GiB, against a request of 32.0 GiB a node. Ask for --mem=48G," in found.fix
    assert "1 h 30 min" in diagnosed("", account=Account("7", "TIMEOUT", time_limit_s=5400)).fix


def test_exit_codes_and_json():
    result = CliRunner().invoke(main, ["diagnose", "--json", str(LOGS / "killed.log")])
    assert result.exit_code == 1
    assert json.loads(result.stdout).keys() >= {"cause", "evidence", "fix", "node", "rank"}
    result = CliRunner().invoke(main, ["diagnose", str(LOGS / "healthy.log")])
    assert result.exit_code == 0 and result.output.startswith("no verdict")


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["absent.log"], "not a log file, a run or a job id"),
        (["x" * 300], "not a log file"),
        (["a.log", "absent.log"], "cannot read the log absent.log"),
        (["."], "Name the logs inside it"),
        (["a.zst"], "compressed with zstd"),
        (["a.log", "--attempt", "1"], "--attempt needs a run"),
        (["12345"], "Slurm has no record"),
    ],
)
def test_misuse(arguments, said):
    Path("a.log").touch()
    Path("a.zst").write_bytes(b"\x28\xb5\x2f\xfd....")
    result = CliRunner().invoke(main, ["diagnose", *arguments])
    assert result.exit_code == 2 and said in result.output
