"""The search of fabrics, against trying every one through the other commands."""

import itertools
from pathlib import Path

import pytest

import simflow
from simflow import Settings
from tests.report.test_html import tab  # noqa: F401

MOE = {"model": "mixtral-8x7b", "ep": 8, "tp": 2, "pp": 2, "seq": 4096, "global_batch": 128}
MOE |= {"zero": 1, "recompute": "full", "sequence_parallel": True}
WORKS = {
    "alltoall": {"collective": "alltoall", "size": "256M"},
    "allreduce": {"collective": "allreduce", "size": "1G"},
    "moe": MOE,
}
SPACE = {
    "family": ["rail", "non-rail", "rail-only"],
    "planes": [1, 2],
    "switch_ports": [16, 32],
    "oversubscription": [1, 3],
    "spine_oversubscription": [1, 3],
    "routing": ["ecmp", "adaptive"],
}
SMALL = "--gpus 256 --switch-ports 16 --planes 1"


def frontier_of(result):
    return [each for each in result.designs if each.on_frontier]


def everything(work):
    """(cost, time) of each combination."""
    for values in itertools.product(*SPACE.values()):
        options = dict(zip(SPACE, values, strict=True))
        settings = Settings(routing=options.pop("routing"))
        fabric = simflow.build_fabric(256, fill_ports=True, **options)
        if "collective" in work:
            (row,) = simflow.bench(work["collective"], fabric, [work["size"]], settings).rows
            time_s = row.time_us / 1e6
        else:
            time_s = simflow.train(fabric, settings, **work).step_time_s
        yield round(simflow.summarize(fabric).bill.cost_usd), time_s


@pytest.mark.parametrize("work", WORKS.values(), ids=WORKS)
def test_the_frontier_is_that_of_trying_everything(work):
    found, best = simflow.design(gpus=256, search=SPACE, **work), []
    for cost, time_s in sorted(everything(work)):
        if not best or time_s < 0.999 * best[-1][1]:
            best.append((cost, time_s))
    assert [round(each.cost_usd) for each in frontier_of(found)] == [cost for cost, _ in best]
    times_s = [each.time_s for each in frontier_of(found)]
    assert times_s == pytest.approx([time_s for _, time_s in best], rel=1e-3)
    assert found.simulated < found.considered / 2


@pytest.mark.parametrize(
    "given",
    [
        {},
        {"sites": 2},
        {"gpu_type": "GH200"},
        {"budget": "500K"},
        {"slowdown": "90%"},
        {"settings": Settings(placement="spread")},
        {"settings": Settings(routing="static")},
    ],
    ids=["plain", "sites", "dragonfly", "budget", "slowdown", "spread", "static"],
)
def test_bounds_and_merged_switches_change_nothing(given):
    asked = {"gpus": 128, "search": {"switch_ports": [16, 32], "planes": 1}, **given}
    quick, slow = (
        simflow.design(**WORKS["alltoall"], **asked, exhaustive=own) for own in (False, True)
    )
    assert slow.simulated == slow.considered > quick.simulated
    for one, other in zip(frontier_of(quick), frontier_of(slow), strict=True):
        assert (one.options, one.limit) == (other.options, other.limit)
        assert one.time_s == pytest.approx(other.time_s)
    assert [case.best for case in quick.price_cases] == [case.best for case in slow.price_cases]


def test_the_options_rebuild_each_design(cli):
    work = "--model mixtral-8x7b --ep 8 --pp 4 --seq 4096 --global-batch 128 --zero 1"
    found = cli(f"design {work} {SMALL} --gpu-type A100 --json").json
    frontier = [each for each in found["designs"] if each["on_frontier"]]
    assert len(frontier) >= 3
    for each in found["designs"]:
        beaten = any(
            one != each and one["cost_usd"] <= each["cost_usd"] and one["time_s"] <= each["time_s"]
            for one in found["designs"]
        )
        assert beaten != each["on_frontier"]
    for each in frontier:
        bill = cli(f"topo {each['options']} --json").json["bill"]
        assert all(bill[key] == each[key] for key in ("switches", "cost_usd", "power_kw"))
        time_s = cli(f"train {work} {each['options']} --json").json["step_time_s"]
        assert each["time_s"] == pytest.approx(time_s)
        fraction = max(0.01, 1 / max(1, bill["cables"] - bill["nics"]))
        failing = cli(f"train {work} {each['options']} --fail-fraction {fraction} --json")
        if each["failure_loss"] is None:
            assert "the fabric is cut" in failing.err
        else:
            loss = 1 - time_s / failing.json["step_time_s"]
            assert each["failure_loss"] == pytest.approx(loss, abs=1e-6)


def designed(**asked):
    return simflow.design(gpus=256, switch_ports=16, planes=1, **WORKS["alltoall"] | asked)


def test_a_budget_and_a_slowdown_choose_along_the_frontier():
    first, second, *_, last = frontier_of(designed())
    assert (first.limit, last.limit, last.slowdown) == ("spine uplinks", "NICs", 0)
    assert designed(budget=second.cost_usd + 1).choice == second
    assert designed(slowdown=0).choice == last
    poor = designed(budget="$1K")
    assert (poor.choice, poor.survives_prices) == (None, None)
    assert "No network is within the budget" in " ".join(poor.warnings)


def test_dear_gpus_make_a_cheap_network_lose_and_prices_can_turn_the_choice():
    def choice(gpu_usd):
        return simflow.design(gpus=256, switch_ports=16, planes=1, gpu_usd=gpu_usd, **MOE)

    free, dear = choice(0), choice("1M")
    assert free.choice.cost_usd < dear.choice.cost_usd
    by_hand = (256e6 + dear.choice.cost_usd) / (4 * 365.25 * 86400) * dear.choice.time_s
    assert dear.choice.usd_per_million_tokens == pytest.approx(by_hand / (128 * 4096) * 1e6)
    assert designed().survives_prices
    tight = designed(budget=frontier_of(designed())[-1].cost_usd)
    assert not tight.survives_prices
    assert [case.holds for case in tight.price_cases[:: len(tight.price_cases) - 1]] == [
        True,
        False,
    ]


def test_a_gpu_with_no_price_gets_the_cheapest_near_the_fastest():
    found = designed(gpu_type="H20")
    assert "within 1%" in found.goal
    assert (found.gpu_usd, found.choice.relative_cost) == (None, None)


def test_a_workload_and_its_page(cli, tab):  # noqa: F811
    name = "<img_src=x>"
    cli(f"workload alltoall --dp 256 --size 256M -o {name}")
    found = cli(f"design {name} --switch-ports 16 --html page.html --json").json
    assert found["choice"]["time_s"] * 1e6 == pytest.approx(
        cli(f"run {name} {found['choice']['options']} --json").json["total_us"]
    )
    tab.goto(Path("page.html").resolve().as_uri())
    assert name in tab.locator("body").inner_text()
    assert tab.locator("#frontier tbody tr").count() == sum(
        d["on_frontier"] for d in found["designs"]
    )
    tab.locator(".plot").first.scroll_into_view_if_needed()
    tab.wait_for_selector(".plot .point")
    assert (
        tab.locator(".plot").first.locator(".scatterlayer .point").count()
        == len(found["designs"]) + 1
    )


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--gpus 64", "no work was given"),
        ("--gpus 64 --model llama3-8b --collective allreduce", "both --collective and --model"),
        ("--gpus 64 --collective allreduce", "Give both"),
        ("--collective allreduce --size 1G", "Give --gpus"),
        ("--model llama3-8b", "Give --gpus"),
        ("{bench} --gpus 1048576", "over the limit"),
        ("{bench} --gpus 1", "takes no time"),
        ("{bench} --gpus 64 --budget 1M --slowdown 1%", "Drop one"),
        ("{bench} --gpus 64 --budget much", "--budget: 'much' is not"),
        ("{bench} --gpus 64 --slowdown 2", "--slowdown is"),
        ("{bench} --gpus 64 --search planes", "Write it like"),
        ("{bench} --gpus 64 --search plains=1", "Did you mean planes"),
        ("{bench} --gpus 64 --search planes=1,x", "--planes is 'x'"),
        ("{bench} --gpus 64 --search routing=ecmp,best", "unknown routing"),
        ("{bench} --gpus 64 --search planes=1 --planes 2", "both given and searched"),
        ("{bench} --gpus 4096 --switch-ports 4", "cannot join"),
        ("{bench} --gpus 64 --fail-fraction 1%", "healthy fabric"),
        ("{bench} --topo file", "builds its own"),
    ],
)
def test_bad_requests(cli, line, words):
    outcome = cli("design " + line.replace("{bench}", "--collective allreduce --size 1G"))
    assert (outcome.code, outcome.out) == (2, "")
    assert words in outcome.err


def test_a_fabric_of_few_links_still_loses_one():
    found = simflow.design(collective="alltoall", size="256M", gpus=256, switch_ports=64, planes=1)
    assert (found.designs[0].oversubscription, found.designs[0].failure_loss > 0.05) == (7, True)


def test_prices_of_nothing(cli):
    parts = "".join(
        f"{key}_usd = 0\n" for key in ("switch", "nic", "optic", "twin_optic", "copper")
    )
    Path("free.toml").write_text(f"format_version = 1\n[link.400]\nswitch_ports = 64\n{parts}")
    job = "--model llama3-8b --tp 4 --zero 1 --seq 4096 --global-batch 64 --gpus 64"
    assert "$/M tokens" in cli(f"design {job} --prices free.toml --gpu-usd 0").out
