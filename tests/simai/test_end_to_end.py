"""The two layouts of EndToEnd.csv. Figures called SimAI's are from its release 1.6
(github.com/aliyun/SimAI, f5efb5a9), on the same input."""

import re
from pathlib import Path

import pytest

from tests.simai_files import GIB, MIB, fields, notes, refusal, row, write_star, write_workload

SUMMARY = (
    "File name, Expose DP comm, Expose DP_EP comm, Expose TP comm, Expose_EP_comm, Expose_PP_comm, "
    "bubble time, total comp, total exposed comm, Total time"
)
COLUMNS = [
    *(f"{phase} {what}" for what in ("compute", "exposed comm") for phase in ("fwd", "wg", "ig")),
    *(name for phase in ("fwd", "wg", "ig") for name in (f"{phase} total comm", "algbw", "busbw")),
]
MIXED = [
    row("gather", wg=f"ALLGATHER {16 * MIB}", ns=(1, 1, 1), update_ns=100),
    row("scatter", wg=f"REDUCESCATTER {32 * MIB}", ns=(1, 1, 1), update_ns=100),
    row("embedding", f"ALLREDUCE {4 * MIB}", ns=(100_000, 1, 50_000), update_ns=100),
    row(
        "attention",
        *(f"{token} {8 * MIB}" for token in ("ALLGATHER", "REDUCESCATTER", "ALLREDUCE")),
        ns=(200_000, 150_000, 150_000),
        update_ns=100,
    ),
    row(
        "moe",
        *(f"{token} {4 * MIB}" for token in ("ALLTOALL_EP", "ALLTOALL_EP", "ALLREDUCE_DP_EP")),
        ns=(300_000, 250_000, 250_000),
        update_ns=100,
    ),
]
# For fwd, wg and ig: MiB, and busbw over algbw on groups of TP 4, DP 8, EP 2 and DP_EP 4.
SENT = [
    [None, (16, 7 / 8), None],
    [None, (32, 7 / 8), None],
    [(4, 3 / 2), None, None],
    [(8, 3 / 4), (8, 7 / 4), (8, 3 / 4)],
    [(4, 1 / 2), (4, 3 / 2), (4, 1 / 2)],
]
ANALYTICAL = "simai analytical -w w.txt"
PIPELINE = [row("scatter", wg=f"REDUCESCATTER {GIB}"), *[row(ns=(10**7, 2 * 10**7, 0))] * 4]


def summary_us(line):
    """Checks each share against the total."""
    total_us = int(line[9])
    cells = [re.fullmatch(r" (\d+) \((\d+\.\d\d)%\)", cell) for cell in line[1:9]]
    for cell in cells:
        assert float(cell[2]) == pytest.approx(100 * int(cell[1]) / total_us, abs=0.06)
    return [*(int(cell[1]) for cell in cells), total_us]


def check_layers(lines, run, time_form, bandwidth_form, tolerance):
    assert [line[:2] for line in lines] == [[text.split()[0], run] for text in MIXED]
    for line, phases in zip(lines, SENT, strict=True):
        assert all(re.fullmatch(time_form, line[index]) for index in (*range(2, 9), 11, 14))
        for index, sent in zip((8, 11, 14), phases, strict=True):
            time_us, algbw, busbw = line[index : index + 3]
            assert re.fullmatch(bandwidth_form, busbw)
            if sent is None:
                assert (float(time_us), algbw, float(busbw)) == (0, "-nan", 0)
                continue
            gibs = sent[0] / 1024 / float(time_us) * 1e6
            assert re.fullmatch(bandwidth_form, algbw)
            assert [float(algbw), float(busbw)] == pytest.approx([gibs, gibs * sent[1]], tolerance)
    assert [float(cell) for cell in lines[2][2:5]] == pytest.approx([100, 50, 0], abs=0.002)


def test_the_simulators_layout(cli):
    write_workload(*MIXED, gpus=32, tp=4, ep=2)
    cli("simai topo --ro -g 32 -psn 8")
    cli("AS_SEND_LAT=2 simai simulator -w w.txt -n Rail_Opti_SingleToR_32g_8gps_400Gbps_H100")
    header, summary, columns, *layers, sums, last = fields()
    assert (",".join(header), summary[0]) == (SUMMARY, "test1")
    assert columns == ["layer_name", "test1", *COLUMNS, "workload finished at"]
    check_layers(layers, "test1", r"\d+\.\d{6}", r"\d+\.\d{6}", 1e-6)
    assert [line[17:] for line in layers] == [[last[5]]] * 5
    assert (sums[:2], len(sums)) == (["SUM", "test1"], 17)
    for index, name in enumerate(COLUMNS, 2):
        if name.endswith("bw"):
            assert sums[index] == "NONE"
        else:
            assert float(sums[index]) == pytest.approx(sum(float(line[index]) for line in layers))
    assert last[::2] == ["total exposed comm", "total comp", "total time"]
    exposed_us, compute_us, total_us = map(float, last[1::2])  # Vidur reads the first.
    assert (compute_us, total_us) == pytest.approx((1450.007, compute_us + exposed_us))
    dp, *others = summary_us(summary)
    assert others == [0, 78, 16, 0, 0, 1450, round(exposed_us), round(total_us)]  # As SimAI's.
    assert dp + 78 + 16 == pytest.approx(exposed_us, abs=1.5)
    simai_us = [30.337, 23.941, 8.06, 24.001, 152.59]
    cells = [layers[2][8], layers[3][8], layers[4][8], layers[3][14], layers[4][11]]
    assert [float(cell) for cell in cells] == pytest.approx(simai_us, rel=0.005)
    assert total_us == pytest.approx(2375.618, rel=0.05)


def test_the_analytical_layout(cli):
    write_workload(*MIXED, gpus=32, tp=4, ep=2)
    cli(f"{ANALYTICAL} -g 32 -g_p_s 8 -n_p_s 8 -nv 360 -nic 48.5 -r mixed-")
    header, summary, columns, *layers = fields("results/mixed-EndToEnd.csv")
    assert (",".join(header), summary[0]) == (SUMMARY, "mixed-")
    assert columns == ["layer_name", "Analytical_test", *COLUMNS]
    check_layers(layers, "Analytical_test", r"\d+", r"\d+\.\d\d", 0.03)
    assert {len(line) for line in layers} == {17}
    *by_group, pp, bubble, compute, exposed, total = summary_us(summary)
    assert (pp, bubble, compute) == (0, 0, 1450)
    assert (exposed, total) == pytest.approx((sum(by_group), compute + exposed), abs=2)
    assert total == pytest.approx(2229, rel=0.1)  # SimAI's formula.


def test_vidur_finds_the_time_of_its_one_collective(cli):
    write_workload(row(fwd=f"ALLREDUCE {16 * MIB}"), gpus=8, tp=8)
    write_star(8)
    variables = "AS_SEND_LAT=6 AS_NVLS_ENABLE=1"
    result = cli(f"{variables} simai simulator -t 16 -w w.txt -n t.txt -c SimAI.conf --json").json
    assert float(fields()[-1][1]) == pytest.approx(result["ops"][0]["time_us"])
    result = cli(f"{ANALYTICAL} -g 8 -g_p_s 8 -r analytical_ --json").json
    last = fields("results/analytical_EndToEnd.csv")[-1]
    assert int(last[5]) == round(result["ops"][0]["time_us"]) > 0


def test_a_name_stays_one_cell_and_is_no_formula(cli):
    write_workload(row('=a,b"c', f"ALLREDUCE {MIB}"), gpus=8, tp=8)
    cli(ANALYTICAL)
    assert fields("results/w-EndToEnd.csv")[-1][:2] == ["'=a_b_c", "Analytical_test"]


def test_analytical_overlaps_hide_their_share(cli):
    write_workload(*PIPELINE, gpus=32, tp=8, pp=2, ga=4, pp_comm=32 * MIB)

    def run(flags):
        result = cli(f"{ANALYTICAL} {flags} -r_f sub -v 1 --json").json
        dp, _, _, _, pp, *rest = summary_us(fields("results/sub/w-EndToEnd.csv")[1])
        assert rest == pytest.approx([30_000, 120_000, dp, 150_000 + dp + pp], abs=1)
        assert result["total_us"] == pytest.approx(rest[-1], abs=1)
        return dp, pp, "-pp_o 0 charges them" in notes(result)

    (dp, hidden, noted), (_, charged, noted_again) = run(""), run("-pp_o 0")
    assert (hidden, noted, noted_again) == (0, True, False)
    assert charged > 4 * 32 / 1024 / 48.5 * 1e6
    assert run("-dp_o 0.75")[0] == pytest.approx(dp / 4, abs=1)
    assert "stage 1" in Path("results/sub/w-chart.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("-dp_o 2", "--dp_overlap is '2.0'"),
        ("-n_p_s 0", "--nic_per_server is '0'"),
        ("-g_p_s 0", "--gpus-per-server is '0'"),
        ("-nv nan", "--nvlink is 'nan'"),
        ("-g 33", "does not divide 33 GPUs"),
        ("-g_type A10G", "Give its NVLink rate with -nv"),
        ("-nic_t cx9", "unknown NIC type 'cx9'"),
        ("-l fr", "Use en or ja"),
    ],
)
def test_a_bad_analytical_flag_is_named_as_it_is_spelt(cli, flags, expected):
    write_workload(*MIXED, gpus=32, tp=4, ep=2)
    assert expected in refusal(cli(f"{ANALYTICAL} {flags}"))
    assert not Path("results").exists()


def test_analytical_takes_an_unknown_gpu_with_its_rate(cli):
    write_workload(row(fwd=f"ALLREDUCE {GIB}"), gpus=8, tp=8)
    result = cli(f"{ANALYTICAL} -g_type A10G -nv 20 --json").json
    assert 1 < result["total_us"] / (1.75 / 20 * 1e6) < 1.5
    assert "1 server of 8 x A10G" in notes(result)


def test_analytical_needs_no_spines_however_many_servers(cli):
    write_workload(row(wg=f"REDUCESCATTER {MIB}"), gpus=1024)
    (op,) = cli(f"{ANALYTICAL} -g_p_s 1 --json").json["ops"]
    assert [tier["tier"] for tier in op["tiers"]] == ["NIC"]
