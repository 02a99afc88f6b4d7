import pytest

from tests.measure.simulated_logs import SIZES, compared, log_text

MIB = 1 << 20


@pytest.mark.parametrize(
    ("slowdown", "verdict"), [(1, "healthy"), (1.2, "healthy"), (1.3, "slow"), (0.7, "faster")]
)
def test_the_largest_sizes_decide(tmp_path, slowdown, verdict):
    run = compared(tmp_path, log_text(8, slowdown=lambda size: slowdown if size > 64 * MIB else 2))
    assert run.verdict == verdict
    assert run.fraction_of_expected == pytest.approx(1 / slowdown, rel=1e-3)
    assert bool(run.causes) == (verdict == "slow")


@pytest.mark.parametrize("spiked", SIZES[-3:])
def test_one_spike_changes_nothing(tmp_path, spiked):
    run = compared(tmp_path, log_text(8, slowdown=lambda size: 9 if size == spiked else 1))
    assert run.fraction_of_expected == pytest.approx(1, rel=1e-3)


@pytest.mark.parametrize(("slowdown", "verdict"), [(1.7, "healthy"), (3, "unknown"), (5, "slow")])
def test_small_sizes_get_a_wide_margin_and_a_finding(tmp_path, slowdown, verdict):
    run = compared(tmp_path, log_text(8, sizes=SIZES[:3], slowdown=slowdown))
    assert (run.verdict, run.reaches_plateau) == (verdict, False)
    assert "Sizes up to 128 KiB are too small" in " ".join(run.findings)


def test_one_rank_is_not_judged(tmp_path):
    (tmp_path / "one.csv").write_text("bytes,time_us\n1024,5\n1048576,9\n")
    run = compared(tmp_path, (tmp_path / "one.csv").read_text(), collective="allreduce", gpus=1)
    assert (run.verdict, run.fraction_of_expected, run.causes) == ("unknown", 1, [])
    assert "nothing to judge" in run.findings[0]
