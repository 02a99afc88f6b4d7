import os
import subprocess

import pytest
from hypothesis import given

from simflow.errors import InputError
from simflow.training.launch.reading import launch_request
from tests.damage import QUICK, damaged, result_or_clear_error

RUN = "torchrun pretrain_gpt.py --bf16"
SCRIPT = r"""#!/bin/bash
#SBATCH -N 4
#SBATCH --gres=gpu:a100:8  # whole servers
# 预训练 — it's a test
set -euo pipefail
export NCCL_ALGO=Ring NCCL_SOCKET_IFNAME=$(ip route | awk '{print $5}')
NCCL_PROTO=LL
SIZE=${1:-small}; TP=${TP:-2}
case "$SIZE" in
  tiny|small) LAYERS=8 ;;
  *) echo "unknown size"; exit 1 ;;
esac
for argument in "$@"; do TP=${argument#*=}; done
MODEL=(
    --num-layers $LAYERS  # a comment
    --hidden-size=$((64 * (LAYERS + 8)))
    --num-attention-heads 16 --swiglu
)
[[ $TP -gt 1 && $SIZE == s* ]] && MODEL+=(--sequence-parallel)
OPTIONS="--seq-length 2048 \
    --tensor-model-parallel-size $TP
    --global-batch-size $((SLURM_NNODES * 16)) --lr 3e-4 --save `pwd`/out"
if [ -d checkpoints ]; then OPTIONS="$OPTIONS --load checkpoints"; fi
cat > ds.json <<EOF
{"zero_optimization": {"stage": 1}, "steps_per_print": $EVERY}
EOF
srun torchrun --nnodes $SLURM_NNODES --nproc_per_node=8 pretrain_gpt.py "${MODEL[@]}" \
    --use-flash-attn \
    $OPTIONS --bf16 --deepspeed --deepspeed_config ./ds.json 2>&1 | tee "log_$(date +%s)"
"""


@pytest.mark.parametrize(
    "saved",
    [
        SCRIPT.encode(),
        SCRIPT.replace("\n", "\r\n").encode("utf-8-sig"),
        SCRIPT.encode("utf-16"),
        SCRIPT.encode("gb18030"),
        SCRIPT.replace("\\\n", "\\  \n").encode(),
        f"Code\nIssues\n```bash\n{SCRIPT}```\n".encode(),
    ],
    ids=range(6),
)
def test_a_script_as_people_write_and_save_it(read, saved):
    request = read(saved)
    expected = {"layers": 8, "hidden": 1024, "tp": 2, "global_batch": 64, "zero": 1}
    assert (expected | {"sequence_parallel": True}).items() <= request.options.items()
    assert (request.gpus, request.gpus_per_server) == (32, 8)
    assert request.nccl == {"NCCL_ALGO": "Ring"}
    assert request.not_modelled == request.warnings == []


@pytest.mark.parametrize(
    "lines",
    [
        "X=$((2 + 3 * 4 - 2 ** 3))",
        "A=13; X=$((A / 2)); Y=$((-7 / 2)); ((Y == -3)) || X=0",
        "A=2; X=$(( A > 1 ? A * 3 : 0 ))",
        "X=1; let X+=4; ((X++))",
        "X=0; for ((i = 0; i < 4; i++)); do X=$((X + i)); done",
        "X=0; for i in {1..9}; do [ $i -gt 3 ] && break; X=$[X + i]; done",
        "X=0; until [ $X -ge 6 ]; do X=$((X + 2)); done",
        ": ${X:=6}",
        "A=; X=${A:-${B-6}}${A:+9}",
        "A=run_6b.sh; A=${A%b*}; X=${A##*_}",
        "A=1,6; A=${A/1,/7}; X=${A:1:1}",
        "A=(4 5); A+=(6); X=${A[-1]}",
        "A=(a b 'c d' e f g); X=${#A[@]}",
        "declare -A T=([7b]=6 ['13b']=9); K=7b; declare -n R=T; X=${R[$K]}",
        "N=V; V=6; X=${!N}",
        "f() { X=$(($1 * $2)); return; X=1; }\nf 2 3",
        "X=6; (X=1); X=2 true",
        "X=6; f() { local X=1; }; f",
        'X=1; if false; then X=2; elif [ ! -z "$X" -a a != b ]; then X=6; else X=3; fi',
        "X=6; while [[ $# -gt 0 ]]; do X=$1; shift; done; while getopts x: o; do X=1; done",
        "if [ $# -lt 1 ]; then echo usage; exit 1; fi; X=6",
        "if [ -f a ]; then X=6; else X=1; exit 1; fi",
        "read -r -d '' X <<'END'\n6\nEND",
    ],
)
def test_shell_constructs(read, lines):
    assert read(f"{lines}\n{RUN} --num-layers $X").options["layers"] == 6


@pytest.mark.parametrize(
    ("text", "gpus", "per_server"),
    [
        ("python -m torch.distributed.launch --nproc_per_node 4 --nnodes 1:2 ARGS", 8, 4),
        ("nohup deepspeed --num_nodes 2 --num_gpus=8 ARGS &", 16, 8),
        ("deepspeed --include localhost:0,1,2 ARGS", 3, None),
        ("deepspeed --hostfile hosts --num_gpus 8 ARGS", None, None),
        ("CUDA_VISIBLE_DEVICES=0,1 torchrun --nproc-per-node gpu ARGS", 2, None),
        ("accelerate launch --num_processes 16 --num_machines 2 ARGS", 16, 8),
        ("#SBATCH --nodes=3\n#SBATCH --ntasks-per-node=4\nsrun -l python -u ARGS", 12, 4),
        ('#SBATCH -N2\nC="python ARGS"\nsrun --ntasks-per-node 8 bash -c "$C"', 16, 8),
        ("mpirun -np 32 python ARGS", 32, None),
        ("C='torchrun --nproc_per_node 8 ARGS'; echo $C; eval $C", 8, None),
        ('for r in 0 1; do ssh h$r "torchrun --nnodes 2 --node_rank $r ARGS"; done', 2, 1),
        ("while true; do torchrun --nproc_per_node 2 ARGS && break; done", 2, None),
        ("python convert_ckpt.py --num-layers 9\npython ARGS", None, None),
        ("--num-layers 6  # only flags\n--bf16", None, None),
    ],
)
def test_launchers(read, text, gpus, per_server):
    request = read(text.replace("ARGS", "pretrain_gpt.py --num-layers 6"))
    assert (request.gpus, request.gpus_per_server) == (gpus, per_server)
    assert request.options["layers"] == 6


def test_scripts_beside_it_are_followed(read, tmp_path):
    (tmp_path / "sizes.sh").write_text("export LAYERS=6\nHIDDEN=32")
    (tmp_path / "run.sh").write_text(f"{RUN} --num-layers $LAYERS --hidden-size ${{HIDDEN:-$1}}")
    request = read('source "$(dirname "$0")/sizes.sh"\nsrun bash run.sh 64')
    assert (request.options["layers"], request.options["hidden"]) == (6, 64)
    assert len(request.inputs) == 3


def test_reading_runs_nothing_and_ignores_the_environment(read, tmp_path, monkeypatch):
    for module, name in ((subprocess, "Popen"), (os, "system"), (os, "fork"), (os, "posix_spawn")):
        monkeypatch.delattr(module, name)
    monkeypatch.setenv("LAYERS", "9")
    monkeypatch.setenv("NCCL_ALGO", "Tree")
    lines = "touch a; A=$(touch b); B=`touch c`; echo x > d; eval 'mkdir e'; cat <(touch f)"
    request = read(f"{lines}\n{RUN} --num-layers ${{LAYERS:-6}}")
    assert (request.options["layers"], request.nccl) == (6, {})
    assert sorted(each.name for each in tmp_path.rglob("*")) == ["elsewhere", "train.sh"]


@pytest.mark.parametrize(
    ("text", "line", "message"),
    [
        (f"A=$(nproc)\nB=$((A * 2))\n{RUN} --num-layers $B", 1, "output of a command.*--layers"),
        (f"\n{RUN} --num-layers $N", 2, r"\$N, which the script does not set"),
        (f"N=2\nif [ -f a ]; then N=4; fi\n{RUN} --num-layers $N", 2, "a condition"),
        (f"A=()\ngrep -q x y && A+=(--swiglu)\n{RUN} ${{A[@]}}", 2, "--swiglu depends on"),
        ("torchrun --nnodes $WORLD_SIZE a.py --bf16", 1, "or give --gpus"),
        (f'A="\n--num-layers many"\n{RUN} $A', 2, "--num-layers is 'many'"),
        (f"for tp in 1 2; do\n{RUN} --tensor-model-parallel-size $tp\ndone", 2, "simflow sweep"),
        ("for TP in 1 2; do\nexport TP; C='bash ./run.sh'\n$C\ndone", 3, "simflow sweep"),
        ("bash ./run.sh", 1, "'./run.sh' is not here"),
        ("echo torchrun a.py --bf16", None, "found no command"),
        ('\nA="open\n\n', 2, "never closed"),
        ("if true; then\necho", 1, "Add the missing fi"),
        ("A=xx\n" + "A=$A$A\n" * 40, 19, "grows past the limit"),
        ("A=(x x)\n" + 'A+=("${A[@]}");' * 40, 2, "limit"),
        ("i=0; while true; do i=$((i + 1)); done", 1, "over the limit"),
        ("f() { f; }; f", None, "nests too deeply"),
        ("A=" + "$(" * 2000, None, "nests too deeply"),
    ],
    ids=range(17),
)
def test_refusals(read, text, line, message):
    with pytest.raises(InputError, match=message) as refusal:
        read(text)
    assert (refusal.value.path.name if line is None else refusal.value.line) == (line or "train.sh")


def test_an_option_stands_in_for_an_unknown_value(read):
    request = read("torchrun --nnodes $(wc -l < hosts) a.py --num-layers $1", layers=4, gpus=8)
    assert request.gpus is None
    assert "layers" not in request.options


def test_flags_that_the_program_would_not_get_are_warned_of(read):
    request = read(f"{RUN} $EXTRA \\\n  # --swiglu \\\n  --use-flash-attn")
    assert "attention" in request.assumed
    assert "Line 3 starts with '--use-flash-attn'" in request.warnings[0]
    assert "$EXTRA" in request.warnings[1]


@QUICK
@given(damaged(SCRIPT))
def test_a_damaged_script_is_read_or_refused(tmp_path_factory, data):
    path = tmp_path_factory.getbasetemp() / "train.sh"
    request = result_or_clear_error(lambda file: launch_request(file, None, None, {}), path, data)
    assert request is None or "".join(request.not_modelled + request.warnings).isprintable()
