import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import REPO

from slurmkit.analysis.lint import RULES, review
from slurmkit.analysis.lint.script import Limits, Site
from slurmkit.login.site.lint import shell_error

PARTITIONS = {"": Limits("short", 3600, 4, 8), "short": Limits("short", 3600, 4, 8), "long": Limits("long")}
SITE = Site(folder_exists=lambda path: path == "there", limits=PARTITIONS.get, shell_error=shell_error)
TOKEN = "hf_" + "Ab3" * 12
RUN = "torchrun t.py"
JOIN = "torchrun --nnodes 2"


def found(body, rule=None, site=SITE):
    """As "LINE severity", counting from the line after #!. In `body`, @ starts a directive and ¶ a line."""
    text = "#!/bin/bash\n" + body.replace("¶", "\n").replace("@-", "#SBATCH -") + "\n"
    result = review(text, site)
    said = ", ".join(f"{one.line - 1} {one.severity}" for one in result.findings if rule in (None, one.rule))
    assert said or rule in (None, "syntax") or not result.skipped, "the rule may not have run"
    return said


CASES = {
    "syntax": [
        ("export KEY=<yours>", "1 error"),
        ("if true; then¶  date¶done", "3 error"),
        ("@--nodes = 2", "1 error"),
        ("#SBATCH \N{EN DASH}nodes=2", "1 error"),
        ("@--job-name='open", "1 error"),
        ("@--nodes 2  # it's two", ""),
        ("shopt -s extglob¶rm !(keep)", ""),
        ("date¶exit 0¶notes (not shell", ""),
        ("# slurmkit: ignore=fixed-prot", "1 warning"),
    ],
    "ignored-directive": [
        ("#SBTACH -N2", "1 warning"),
        ("date¶@-N2", "2 error"),
        ("# SBATCH -N2", "1 warning"),
        ("  @-N2", "1 warning"),
        ("#sbatch --nodes=2", "1 warning"),
        ("@-N $N", "1 error"),
        ("@-J $NAME", "1 warning"),
        ("@-N2 # not $N", ""),
        ("##SBATCH -N2¶date¶##SBATCH -N2", ""),
        ("#   sbatch --nodes=2 this.sh", ""),
        ("cat >inner.sh <<END¶@-N $N¶END", ""),
        ('text="¶@-N2¶"', ""),
    ],
    "hidden-exit-code": [
        ("srun python t.py &", "1 error"),
        ("source common.sh¶torchrun t.py¶date", "2 warning"),
        ("set -e¶source common.sh¶srun t | tee log", "3 error"),
        ("source venv/bin/activate¶torchrun t.py¶date", "2 error"),
        ("torchrun t.py && touch ok¶[ -f ok ]", ""),
        ("torchrun t.py && exit 0¶echo failed¶false", ""),
        (f"{RUN}¶echo done", "1 error"),
        ("python t.py; date", "1 error"),
        (f"{RUN} || echo failed", "1 error"),
        ("set -e¶srun x 2>&1 | tee log", "2 error"),
        ("srun bash <<END | tee log¶python t.py¶END", "1 error"),
        (f"set -e¶{RUN} &¶wait", "3 error"),
        (f"{RUN} &¶wait $!¶echo done", "2 error"),
        (f"set -e¶set +e¶{RUN}¶date", "3 error"),
        (f"go() {{¶  {RUN}¶}}¶go¶date", "2 error"),
        (f"if true; then¶  {RUN}¶else¶  date¶fi¶date", "2 error"),
        (f"set -e¶srun bash -c '{RUN}; date'", "2 error"),
        (f"{RUN}¶echo $?", "1 warning"),
        (f"{RUN}¶# the end", ""),
        (f"set -xe¶{RUN}¶echo done", ""),
        (f"set -o errexit¶{RUN}¶echo done", ""),
        ("set -euo pipefail¶srun x | tee log¶date", ""),
        ("srun x | tee log¶exit ${PIPESTATUS[0]}", ""),
        (f"{RUN}¶code=$?¶date¶exit $code", ""),
        (f"{RUN}¶exit", ""),
        (f"{RUN} || exit 1¶date", ""),
        (f"{RUN} || true¶date", ""),
        (f"{RUN} && echo done", ""),
        (f"exec {RUN}¶date", ""),
        (f"if {RUN}; then date; fi¶date", ""),
        (f"if true; then¶  {RUN}¶else¶  date¶fi", ""),
        (f"case $1 in¶a) {RUN} ;;¶b) date ;;¶esac", ""),
        (f"trap 'exit 1' ERR¶{RUN}¶date", ""),
        (f'{RUN} &¶wait "$!"', ""),
        (f"python prepare.py¶{RUN}", ""),
        (f"echo {RUN}¶host=$(srun x)¶srun hostname¶date", ""),
    ],
    "arguments-dropped": [
        (RUN, ""),
        (f"# Usage: sbatch job.sh --lr 0.1¶{RUN}", "2 warning"),
        (f"# Usage: sbatch --time=5 job.sh¶{RUN}", ""),
        (f'ARGS="$@"¶{RUN}', "1 warning"),
        (f"srun bash -c '{RUN} \"$@\"'", "1 warning"),
        (f'srun bash -c \'{RUN} "$@"\' bash "$@"', ""),
        (f'{RUN} "$@"', ""),
        (f'ARGS="$*"¶{RUN} $ARGS', ""),
        ("date", ""),
    ],
    "broken-continuation": [
        (f"{RUN} \\ # why¶  --lr 1", "1 error"),
        (f"{RUN} \\ ¶  --lr 1 \\  ¶  --seed 2", "1 error, 2 error"),
        (f"{RUN} \\¶  # --old 1 \\¶  --lr=1", "3 error"),
        (f"{RUN} \\¶  --seed 2¶  --lr 1", "3 error"),
        (f"{RUN} \\ ¶date", "1 warning"),
        (f'A=(¶  --lr 1 # why¶)¶B="¶--seed 2 \\ ¶"¶{RUN} # see \\ ¶cat <<E¶--x \\ ¶E', ""),
        ("exit¶--lr 1", ""),
        ("case $1 in¶  --fast) echo a;;¶  -n|--dry) shift;;¶esac", ""),
        ('if [[ -f a &&¶  -f b ]]; then date; fi¶echo "a¶--b"; date', ""),
        (f"A=1 \\¶{RUN} 2>&1 \\¶  --a $(date) \\¶  --b=`date` --c 3", ""),
    ],
    "script-folder": [
        ('@-N1¶cd "$(dirname "$(realpath "$0")")"', "2 warning"),
        ("@-N1¶source ${BASH_SOURCE%/*}/env.sh", "2 warning"),
        ('cd "$(dirname "$0")"', ""),
        ('@-N1¶cd "${SLURM_SUBMIT_DIR:-$(dirname "$0")}"', ""),
        ('@-N1¶cp "$0" out/', ""),
    ],
    "gpu-binding": [
        ("@--ntasks-per-node=4¶@--gpus-per-task=1¶srun python t.py", "2 warning"),
        ("srun -n4 --gpu-bind=closest python t.py", "1 warning"),
        ("@--ntasks-per-node=4 --gpus-per-task=1¶srun --gpu-bind=none python t.py", ""),
        ("@-N2 -n2 --gpus-per-task=4¶srun python t.py", ""),
    ],
    "master-address": [
        (f"@-N2¶srun {JOIN} --rdzv_endpoint=localhost:2000 t.py", "2 error"),
        ("@-N2¶A=127.0.0.1¶srun accelerate launch --num_machines 2 --main_process_ip $A t.py", "3 error"),
        (f"@-N2¶srun bash -c '{JOIN} --master_addr $(hostname) t.py'", "2 error"),
        (f"@-N2¶srun {JOIN} --master_addr $SLURM_NODELIST t.py", "2 error"),
        (f"@-N2¶srun {JOIN} --standalone t.py", "2 error"),
        (f"@-N2¶srun {JOIN} t.py", "2 warning"),
        ("@-N2¶export MASTER_ADDR=localhost¶srun python t.py", "2 warning"),
        (f'@-N2¶srun bash -c "{JOIN} --master_addr $(hostname) t.py"', ""),
        (f"@-N2¶A=localhost¶if x; then A=$(y); fi¶srun {JOIN} --master_addr $A t.py", ""),
        ("@-N1¶export MASTER_ADDR=localhost¶srun python t.py", ""),
        (f"@-N2¶srun bash -c '{JOIN} --local-addr $(hostname) --rdzv-endpoint $HEAD t.py'", ""),
    ],
    "port-range": [
        ("@--exclusive¶torchrun --rdzv-endpoint $head:70000 t.py", "2 error"),
        ("MASTER_PORT=80", "1 warning"),
        ("MASTER_PORT=$((10000 + $SLURM_JOB_ID))", "1 warning"),
        ("MASTER_PORT=$((RANDOM % 9000 + 60000))", "1 warning"),
        ("torchrun --master_port $SLURM_JOB_ID t.py", "1 warning"),
        ("MASTER_PORT=$((20000 + SLURM_JOB_ID % 9000))¶MASTER_PORT=$(((SLURM_JOB_ID + 7) % 9000))", ""),
    ],
    "launcher-per-task": [
        (f"srun --ntasks-per-n=8 --unbuf {RUN}", "1 error"),
        (f"srun --cpu-bind none -lun 4 -N1 {RUN}", "1 error"),
        (f"@--ntasks-per-node=8¶srun --ntasks-per-no 1 --kill-on-bad {RUN}", ""),
        (f"@--ntasks-per-node=8¶srun {RUN}", "2 error"),
        ("@-N2¶@-n 16¶srun python -u -m torch.distributed.run t.py", "3 error"),
        (
            '@--ntasks-per-node 8¶go=(accelerate launch t.py)¶srun -l apptainer exec a.sif "${go[@]}"',
            "3 error",
        ),
        ("@-N2¶srun slurmkit run t.py", "2 error"),
        ("@--ntasks-per-node=8¶srun python t.py", ""),
        (f"@--ntasks-per-node=8¶{RUN}", ""),
        (f"@--ntasks-per-node=8¶srun --ntasks-per-node=1 {RUN}", ""),
        (f"@-N2¶@--ntasks-per-node=8¶srun -n $SLURM_NNODES {RUN}", ""),
        (f"@--ntasks-per-node=8¶srun $OPTIONS {RUN}", ""),
        ("@--ntasks-per-node=8¶srun torchrun --nproc_per_node=1 t.py", ""),
        (f"@--ntasks-per-node=8¶srun bash -c '[ $SLURM_LOCALID != 0 ] || {RUN}'", ""),
        (f"@--ntasks-per-node=8¶#SBATCH hetjob¶@-N1¶srun --het-group=1 {RUN}", ""),
    ],
    "single-node-launch": [
        ("@-N2¶srun torchrun --nnodes 4 t.py", "2 warning"),
        ("@-N2¶srun torchrun --nnode=2 t.py", ""),
        ("@-N2¶make_hosts >/job/hostfile¶deepspeed t.py", ""),
        ("@-N2¶exec /v/bin/python -m slurmkit run t.py", ""),
        (f"@-N2¶{RUN}", "2 error"),
        (f"@-N2¶head=$(srun -N1 hostname)¶{JOIN} t.py", "3 error"),
        ("@-N2¶deepspeed t.py", "2 error"),
        ("@-N2¶python t.py", "2 warning"),
        (f"@-N2¶srun {RUN} --nnodes 2", "2 error"),
        (f"@-N2¶srun {JOIN} t.py", ""),
        ("@-N2¶srun torchrun $OPTIONS t.py", ""),
        ('@-N2¶go=torchrun¶if x; then go="$go --nnodes 2"; fi¶srun $go t.py', ""),
        (f"@-N2¶srun -N1 -n1 {RUN}", ""),
        ("@-N2¶deepspeed --hostfile hosts t.py", ""),
        (f"@-N2¶mpirun -np 2 {RUN}", ""),
        (f"@-N2¶$START {RUN}", ""),
        ("@-N2¶srun ray start &¶python t.py", ""),
        ("@-N2¶slurmkit run t.py", ""),
    ],
    "early-rank": [
        ("srun torchrun --node_rank $SLURM_NODEID t.py", "1 error"),
        (f'rank=${{SLURM_PROCID}}¶go="{JOIN} \\¶  --node-rank=$rank"¶srun bash -c "$go t.py"', "4 error"),
        ("srun bash <<END¶torchrun --node_rank $SLURM_NODEID t.py¶END", "1 error"),
        ("srun torchrun --rdzv_backend c10d --node_rank $SLURM_NODEID t.py", "1 warning"),
        ('srun bash -c "torchrun --node_rank \\$SLURM_NODEID t.py"', ""),
        ("srun bash -c 'torchrun --node_rank $SLURM_NODEID t.py'", ""),
        ("go='torchrun --node_rank $SLURM_NODEID'¶srun bash -c \"$go t.py\"", ""),
        ("srun bash <<'END'¶torchrun --node_rank $SLURM_NODEID t.py¶END", ""),
        ("torchrun --node_rank $SLURM_NODEID t.py", ""),
        ("@-N1¶srun torchrun --node_rank $SLURM_NODEID t.py", ""),
    ],
    "gpu-override": [
        ("deepspeed --include localhost:0,1 t.py", "1 warning"),
        ("deepspeed --num_gpus 2 t.py", "1 warning"),
        ("export CUDA_VISIBLE_DEVICES=0,1", "1 warning"),
        ("@--exclusive¶CUDA_VISIBLE_DEVICES=0 deepspeed --num_gpus=1 t.py", ""),
        ("deepspeed t.py --num_gpus 2", ""),
    ],
    "gpu-count": [
        ("@--gpus=2¶torchrun --nproc 4 t.py", "2 error"),
        ("@--gres=gpu:2¶N=4¶source site.sh¶torchrun --nproc-per-node $N t.py", "4 warning"),
        ("@--gres=gpu:2¶N=4¶((N /= 2))¶torchrun --nproc-per-node $N t.py", ""),
        ("@--gres=gpu:2¶N=2¶f() { local N=4; }¶f¶torchrun --nproc-per-node $N t.py", ""),
        ("@--gres=gpu:2¶torchrun --nproc-per-node 4 t.py", "2 error"),
        ("@--gpus-per-node=a100:2¶N=4¶srun torchrun --nproc_per_node=$N t.py", "3 error"),
        ("@--gres=gpu:4¶torchrun --nproc-per-node 2 t.py", "2 warning"),
        ("@--gres=gpu:a100:4,nvme:100¶torchrun --nproc-per-node 4 t.py", ""),
        ("@--gres=gpu:2¶N=4¶if x; then N=2; fi¶torchrun --nproc-per-node $N t.py", ""),
        ("@--gres=gpu:2¶N=4¶for N in 1 2; do torchrun --nproc-per-node $N t.py; done", ""),
        ("@--gres=gpu:2¶N=4¶read N <f¶torchrun --nproc-per-node $N t.py", ""),
    ],
    "signal-unhandled": [
        ("@--signal=B:TERM@60¶trap save EXIT¶srun t &¶wait $!", "1 warning"),
        ("@--signal=B:USR1@60¶for s in USR1 TERM; do trap save $s; done¶srun t &¶wait $!", "1 warning"),
        ("@--signal=B:USR1@60¶trap save USR1¶python prepare.py¶bash train.sh &¶wait $!", ""),
        (f"@--signal=B:USR1@60¶{RUN}", "1 error"),
        (f"@--signal=B:10@60¶trap save SIGUSR1¶{RUN}", "3 error"),
        (f"@--signal=B:USR1@60¶trap '' USR1¶{RUN}", "3 error"),
        (f"@--signal=B:USR1@60¶source helpers.sh¶{RUN}", "1 warning"),
        (f"@--signal=USR1@60¶trap save USR1¶srun {RUN}", "2 warning"),
        (f"@--signal=B:USR1@60¶exec srun {RUN}", ""),
        (f"@--signal=B:USR1@60¶trap save USR1¶srun {RUN} | tee log &¶wait $!", ""),
        ("@--signal=USR1@60¶srun python t.py", ""),
        (f"trap tidy EXIT TERM¶{RUN}", ""),
    ],
    "requeue-truncates": [
        ("@--requeue", "1 error"),
        ("scontrol requeue $SLURM_JOB_ID", "1 warning"),
        ("@--requeue¶@--open-mode append", ""),
    ],
    "missing-log-folder": [
        ("@-o logs/%j.out¶@-e logs/%j.err¶mkdir -p logs", "1 warning"),
        ("@-o /far/logs/x¶mkdir -p /far/logs/", "1 warning"),
        ("@-o there/x¶mkdir -p there", ""),
        ("@-o /far/logs/x", ""),
        ("@-o %x.out", ""),
    ],
    "fixed-port": [
        ("export MASTER_PORT=29500¶torchrun --master_port $MASTER_PORT t.py", "1 warning"),
        ("torchrun --rdzv-endpoint $head:29500 t.py", "1 warning"),
        ("torchrun --rdzv-endpoint localhost:0 t.py", ""),
        ("MASTER_PORT=$((20000 + SLURM_JOB_ID % 9000))", ""),
        ("@--exclusive¶MASTER_PORT=29500", ""),
    ],
    "secret": [
        ("srun printenv¶env | sort¶env | sort >file¶env A=1 date", "1 warning, 2 warning"),
        (f"export HF_TOKEN={TOKEN}", "1 error"),
        (f"# was {TOKEN}", "1 error"),
        (f"WANDB_API_KEY='{'0a' * 20}'", "1 error"),
        (f"python t.py --api-key {'0a' * 20}", "1 error"),
        (f"wandb login --relogin {'0a' * 20}¶wandb login $KEY", "1 error"),
        (f"export KEY={'0a' * 20}", "1 warning"),
        ("printenv", "1 warning"),
        ("HF_TOKEN=$OTHER¶WANDB_API_KEY=$(cat key)¶git clone https://me:$PASS@host/x", ""),
        ("HF_TOKEN=your_token¶python t.py --max-tokens 4096 --eos-token end", ""),
        ("printenv | grep SLURM¶printenv HOME", ""),
    ],
    "dead-setting": [
        ("export HF_HUB_ENABLE_HF_TRANSFER=1¶TRANSFORMERS_CACHE=x python t.py", "1 warning, 2 warning"),
        ("export NCCL_ASYNC_ERROR_HANDLING=1", "1 warning"),
        ("export TORCH_NCCL_ASYNC_ERROR_HANDLING=1", ""),
    ],
    "over-limit": [
        ("@-t 61¶@-N5¶@--gres=gpu:9", "1 error, 2 error, 3 error"),
        ("@--qos=long¶@-t 1-0", "2 warning"),
        ("@-t 1:00:00¶@-N4-8¶@--gres=gpu:8", ""),
        ("@-p short,long¶@-t 1-0", ""),
        ("@-p elsewhere¶@-t 1-0", ""),
    ],
}


@pytest.mark.parametrize(
    ("rule", "body", "expected"), [(rule, *case) for rule in RULES for case in CASES[rule]]
)
def test_rule(rule, body, expected):
    assert found(body, rule) == expected


def test_a_comment_in_backticks_is_no_error_though_the_parser_gives_up_on_it():
    result = review(f"#!/bin/bash\n{RUN} \\\n  `# why` \\\n  --lr 1\n", SITE)
    assert result.findings == [] and "cannot follow" in result.skipped


@pytest.mark.parametrize("path", sorted((REPO / "sbatch").glob("*.sh")), ids=lambda path: path.name)
def test_templates_are_clean(path):
    result = review(path.read_text(), SITE)
    assert (result.findings, result.skipped) == ([], "")


@pytest.mark.parametrize(
    "save", [lambda text: text.replace("\n", "\r\n"), lambda text: "\ufeff" + text, lambda text: text[1:]]
)
def test_a_file_that_sbatch_refuses_is_still_reviewed(save):
    findings = review(save("#!/bin/bash\nexport MASTER_PORT=29500\n"), SITE).findings
    assert [(one.line, one.rule) for one in findings] == [(1, "syntax"), (2, "fixed-port")]


def test_comments_silence_one_rule_in_one_place():
    port = "MASTER_PORT=2001"
    assert found(f"{port} # slurmkit: ignore=fixed-port¶TRANSFORMERS_CACHE=x") == "2 warning"
    assert found(f"# slurmkit: ignore=secret, fixed-port¶{port}¶MASTER_PORT=2002") == "3 warning"
    assert found(f"{port} # slurmkit: ignore=secret") == "1 warning"
    assert found(f"{port}¶MASTER_PORT=2002¶# slurmkit: ignore-file=fixed-port") == ""


def test_a_site_that_appends_logs_needs_no_open_mode():
    assert found("@--requeue", site=Site(appends_logs=lambda: True)) == ""


def test_findings_never_repeat_a_secret():
    findings = review(f"#!/bin/bash\n#SBATCH {TOKEN}\nfor x {TOKEN}\n", SITE).findings
    assert len(findings) == 4
    assert TOKEN not in str(findings)


@pytest.mark.parametrize(
    "body",
    ["A=x¶" + "A=$A$A¶" * 80 + "srun $A", "f() { f; f; f; f; f; f; f; f; }¶f", "x=" + "$(" * 900 + ")" * 900],
    ids=["doubling", "recursion", "nesting"],
)
def test_scripts_that_grow_without_bound_are_cut_short(body):
    assert "error" not in found(body, site=Site())


@settings(max_examples=150)
@given(
    st.lists(st.sampled_from([body for cases in CASES.values() for body, _ in cases]), max_size=4), st.data()
)
def test_any_mixture_cut_anywhere_gets_findings_on_its_own_lines(bodies, data):
    text = "#!/bin/bash\n" + "\n".join(bodies).replace("¶", "\n").replace("@-", "#SBATCH -")
    text = text[: data.draw(st.integers(0, len(text)))]
    for one in review(text, Site()).findings:
        assert 1 <= one.line <= text.count("\n") + 1
        assert one.rule in RULES
