"""Scripts that take arguments, hand their launch to another shell, or make their own files."""

import pytest

import simflow
from simflow.errors import InputError
from simflow.training.launch.launch_command import find_launch
from simflow.training.setup import read_job_inputs

JOB = "pretrain_gpt.py --num-layers 6 --bf16"
RUN = f"torchrun --nnodes 2 --nproc_per_node 8 {JOB}"
SIZED = """size=$1; tp=${2:-1}
case $size in small) depth=2;; large) depth=6;; esac
torchrun --nnodes ${NODES} --nproc_per_node 8 pretrain_gpt.py --bf16 --num-layers $depth \\
  --hidden-size 64 --num-attention-heads 4 --seq-length 64 --tensor-model-parallel-size $tp
"""


@pytest.fixture
def ask(tmp_path):
    def request(text, fabric=None, **options):
        (tmp_path / "run.sh").write_text(text)
        return read_job_inputs(fabric, None, {"script": tmp_path / "run.sh", **options}).request

    return request


@pytest.mark.parametrize(
    ("script_args", "env"),
    [("large 4", {"NODES": 2}), (["large", 4], ["NODES=2"]), ("'large' 4", "NODES=2")],
)
def test_arguments_and_variables(ask, script_args, env):
    request = ask(SIZED, script_args=script_args, env=env)
    assert (request.options["layers"], request.options["tp"], request.gpus) == (6, 4, 16)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, r"\$NODES.*--env NODES=VALUE, or give --gpus.*\$1.*--script-args"),
        ({"gpus": 8}, r"line 1: --num-layers depends on \$1.*--script-args"),
        ({"gpus": 8, "script_args": "huge"}, r"\$depth, which is set only in a branch"),
        ({"env": ["NODES"]}, "--env is 'NODES'"),
        ({"script_args": "'large"}, "never closed"),
    ],
)
def test_an_error_says_how_to_give_the_value(ask, options, message):
    with pytest.raises(InputError, match=message):
        ask(SIZED, **options)


@pytest.mark.parametrize(
    ("text", "options", "note"),
    [
        (f"if [ $2 = true ]; then A=--swiglu; fi\n{RUN} $A", {}, "tests $2"),
        (f"TP=2\n{RUN}", {"env": {"TP": 4}}, "changes TP"),
        (RUN, {"env": {"TP": 4}}, "does not name TP"),
        (RUN, {"script_args": "4"}, "reads no arguments"),
        (f'A="--swiglu\n# --use-flash-attn\n"\n{RUN} $A', {}, "The # after --swiglu"),
        (f'A="--swiglu # --use-flash-attn"\neval {RUN} $A', {}, "so --use-flash-attn and the rest"),
        (f"python {JOB}", {}, "one replica"),
    ],
)
def test_notes(ask, text, options, note):
    assert any(note in each for each in ask(text, **options).warnings)


def test_a_sweep_varies_them(tmp_path):
    (tmp_path / "run.sh").write_text(SIZED)
    matrix = "spec: {from: run.sh, script_args: [small, large 2], env: [A=1, {NODES: 2}]}"
    (tmp_path / "m.yaml").write_text(matrix)
    table = simflow.sweep(tmp_path / "m.yaml", tmp_path / "out", env=["NODES=1"]).to_frame()
    assert list(table["status"]) == ["ok"] * 4
    assert table["step_time_s"].nunique() == 4


@pytest.mark.parametrize(
    "text",
    [
        f'C="{RUN}"; srun -c 8 -m block /bin/bash --login -ec "$C"',
        f"export C='{RUN}'; srun singularity exec -B a.sh --nv x.sif sh -c '$C'",
        f"docker run -m 9g --gpus all -e N=2 x bash -lc '{RUN.replace('2', '$N')}'",
        f"srun --export=ALL,A=1,N=2 enroot start x bash -c '{RUN.replace('2', '$N')}'",
        f'sbatch -N 2 --ntasks-per-node=8 --wrap "srun python {JOB}"',
        f'sbatch --wrap="srun numactl -N 0 python {JOB}" -n 16',
        f"N=2\nsbatch <<E\n#SBATCH -N $N\n#SBATCH --ntasks-per-node 8\nsrun python {JOB}\nE",
        f"ID=$(cat <<'E' | sbatch -N2\n#SBATCH -N 9\n{RUN.replace('2', '$SLURM_NNODES')}\nE\n)",
        f"F=$(mktemp)\ncat > $F <<E\n#SBATCH -n 16\nsrun python {JOB}\nE\nsbatch $F",
        f'#SBATCH -N 2\nif [ -z "$SLURM_JOB_ID" ]; then sbatch $0; exit; fi\n{RUN}',
        f"ssh node bash <<E\ncd /work\n{RUN}\nE",
        f'for h in $(cat hosts); do ssh -n -o "A b" $h cd /work "&&" {RUN} & done',
        f'pdsh -R ssh -w n[1-2] "cd /work; {RUN} --node_rank %n"',
        f'tmux new -d -s job "{RUN}"',
        f"srun -n 16 ./bind.sh python {JOB}",
        f"#SBATCH --gpus=h100:16\nsrun python {JOB}",
    ],
)
def test_wrappers(ask, text):
    request = ask(text)
    assert (request.gpus, request.options["layers"]) == (16, 6)


def test_line_breaks_in_a_command_string_are_read_as_meant(ask):
    request = ask(f'A="\n  --swiglu\n"\nsrun bash -c "{RUN} $A --seq-length 64"')
    assert (request.options["gated_mlp"], request.options["seq"]) == (True, 64)
    assert "Line 4 of run.sh hands a shell text with a line break" in request.warnings[0]


@pytest.mark.parametrize(
    "launcher",
    ["deepspeed", "deepspeed --hostfile h --num_gpus 8", "srun python", "torchrun $(cat flags)"],
)
def test_a_launcher_with_no_count_needs_one(ask, launcher):
    with pytest.raises(InputError, match=r"line 2: .*ive --gpus"):
        ask(f"\n{launcher} {JOB}")
    for options in ({"gpus": 8}, {"dp": 2}):
        assert not any("GPUs" in each for each in ask(f"{launcher} {JOB}", **options).warnings)


def test_a_fabric_gives_the_count(ask):
    assert ask(f"deepspeed {JOB}", simflow.build_fabric(8)).gpus is None


@pytest.mark.parametrize(
    "lines",
    [
        "sed 's/STAGE/2/' base.json > made.json",
        'S=2; sed "s/EVERY/$(date)/" base.json \\\n | sed "s|STAGE|${S}|g" \\\n > made.json',
        "cp base.json made.json; sed -i -e 's/STAGE/2/' made.json",
        "sed 's/STAGE/${S}/' base.json > t; S=2 envsubst < t | tee made.json",
        'T=$(cat base.json); echo "${T/STAGE/2}" > made.json',
    ],
)
def test_a_file_made_from_a_template(ask, tmp_path, lines):
    template = '{"zero_optimization": {"stage": STAGE},\n"steps_per_print": "EVERY"}'
    (tmp_path / "base.json").write_text(template)
    assert ask(f"{lines}\n{RUN} --deepspeed_config made.json").options["zero"] == 2
    assert not (tmp_path / "made.json").exists()


def test_a_file_that_the_script_would_replace_is_not_read(ask, tmp_path):
    (tmp_path / "made.json").write_text('{"zero_optimization": {"stage": 1}}')
    with pytest.raises(InputError, match="depends on the output of a command"):
        ask(f"jq . base.json > made.json\n{RUN} --deepspeed_config made.json")


def test_a_variable_of_a_branch_not_taken_is_empty(ask):
    flags = "--num-experts 8 --moe-layer-freq '([1]*6)' $more"
    request = ask(f"if false; then more=--swiglu; fi\n{RUN} {flags}")
    assert request.options["experts"] == 8
    assert not any("$more" in each for each in request.warnings)


def test_an_error_cites_the_branch_that_was_taken(ask):
    text = 'if true; then\nA="--seq-length x"\nelse\nA="--seq-length 64"\nfi\n'
    with pytest.raises(InputError, match="line 2: --seq-length is 'x'"):
        ask(f"{text}{RUN} $A")


@pytest.mark.parametrize(
    ("program", "message"),
    [
        ("pretrain_bert.py", "an encoder, such as BERT"),
        ("$ROOT/pretrain_t5.py", "such as T5"),
        ("train.py --decoder-num-layers 6", "takes --decoder-num-layers"),
        ("pretrain_retro.py", "retriever"),
        ("pretrain_vision_classify.py", "vision"),
        ("examples/multimodal/train.py", "multimodal"),
        ("pretrain_mamba.py", "no flag says which"),
    ],
)
def test_other_kinds_of_model_are_refused(ask, program, message):
    with pytest.raises(InputError, match=message):
        ask(f"torchrun {program} --num-layers 6")


@pytest.mark.parametrize(
    ("command", "program", "arguments"),
    [
        ("torchrun -m torchtitan.train", "torchtitan.train", []),
        ("llamafactory-cli train a.yaml", "llamafactory-cli", ["train", "a.yaml"]),
        ("python deepy.py train.py a.yml b.yml", "train.py", ["a.yml", "b.yml"]),
        ("python gpt_pretraining.py model.seq=1", "gpt_pretraining.py", ["model.seq=1"]),
        (
            "python /bert/pretrain_mamba.py --num-layers 1 --hybrid-layer-pattern M",
            "/bert/pretrain_mamba.py",
            ["--num-layers", "1", "--hybrid-layer-pattern", "M"],
        ),
    ],
)
def test_the_program_and_its_arguments(tmp_path, command, program, arguments):
    (tmp_path / "run.sh").write_text(f"python download.py a.yaml\n{command}")
    launch = find_launch(tmp_path / "run.sh")
    assert (launch.program, launch.arguments) == (program, arguments)
