import pytest
from hypothesis import given

from simflow.errors import InputError
from simflow.measure.logs.megatron_log import is_megatron_log, read_megatron_log
from simflow.training.launch.reading import launch_request
from tests.damage import QUICK, damaged, result_or_clear_error

ARGUMENTS = {
    "attention_backend": "AttnBackend.auto",
    "bf16": True,
    "cp_comm_type": ["p2p"],
    "create_attention_mask_in_dataloader": False,
    "fp8": None,
    "group_query_attention": False,
    "hidden_size": 512,
    "kv_lora_rank": 32,
    "lr": 0.001,
    "moe_layer_freq": 1,
    "num_attention_heads": 8,
    "num_layers": 4,
    "num_query_groups": 1,
    "world_size": 16,
}
TABLE = "\n".join(
    [
        "------------------------ arguments ------------------------",
        *(f"  {name} {'.' * (48 - len(name))} {value}" for name, value in ARGUMENTS.items()),
        "-------------------- end of arguments ---------------------\n",
    ]
)


def lines(times_ms, batch=32, first=1, skipped=0):
    return "".join(
        f" [2025-01-02 03:04:05] iteration {number:8}/{100:8} | consumed samples: {64:12} |"
        f" elapsed time per iteration (ms): {time_ms:.1f} | learning rate: 1.000000E-04 |"
        f" global batch size: {batch:5} | number of skipped iterations: {skipped:3} |\n"
        for number, time_ms in enumerate(times_ms, start=first)
    )


STEADY = lines([9000, 2000, 1010, 1000, 990])


@pytest.fixture
def read(tmp_path):
    def log(text, encoding="utf-8"):
        (tmp_path / "train.log").write_text(text, encoding)
        return read_megatron_log(tmp_path / "train.log")

    return log


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        (STEADY, None),
        ("".join(f"[rank7]: {line}\nNCCL INFO ring\n" * 2 for line in STEADY.split("\n")), None),
        (STEADY.replace("\n", ""), None),
        (STEADY.replace("(ms)", "(s)").replace(".0 |", "e-3 | TFLOPs: 150.1 |"), None),
        (STEADY + lines([400] * 9, first=6, skipped=1), None),
        (STEADY + " iteration 6/100 | elapsed time per iteration (ms): 10", "Damaged"),
        (lines([500] * 9) + STEADY, "2 runs"),
        (lines([300] * 5, batch=8) + lines([1010, 1000, 990], first=6), "batch changes"),
    ],
    ids=range(8),
)
def test_the_median_of_the_steady_iterations(read, text, warning):
    log = read(text)
    assert (log.step_time_s, log.iterations, log.global_batch) == (1.0, 3, 32)
    assert [warning in each for each in log.warnings] == [True] * bool(warning)
    assert log.arguments is None


def test_short_and_unsteady_logs_are_warned_of(read):
    assert "start-up" in read(lines([9000]), "utf-16").warnings[0]
    assert read(lines([9000, 1000])).step_time_s == 1
    assert "not steady" in read(lines([1, 1, 500, 1000, 2000])).warnings[0]


def test_the_table_of_arguments_reads_as_a_job(read):
    request = launch_request(None, read(TABLE + STEADY).arguments, None, {})
    assert {"layers": 4, "mask_broadcast": False}.items() <= request.options.items()
    assert not {"kv_heads", "kv_rank"} & request.options.keys()
    assert (request.gpus, request.not_modelled) == (16, [])


def test_a_log_of_the_first_rank_is_recognised_and_refused(read, tmp_path):
    with pytest.raises(InputError, match="log of the last rank"):
        read(TABLE)
    assert is_megatron_log(tmp_path / "train.log")
    (tmp_path / "other.log").write_text("bytes,time_us\n8,20\n")
    assert not any(map(is_megatron_log, [tmp_path / "other.log", tmp_path, "absent", "-"]))


@QUICK
@given(damaged(TABLE + STEADY))
def test_a_damaged_log_is_read_or_refused(tmp_path_factory, data):
    log = result_or_clear_error(read_megatron_log, tmp_path_factory.getbasetemp() / "log", data)
    assert log is None or 0 < log.step_time_s < 1e6
