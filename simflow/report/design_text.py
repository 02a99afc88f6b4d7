"""A search of fabrics in words, for the terminal and for its page."""

from collections.abc import Iterator

from simflow.report.study_text import command_lines
from simflow.report.table import printable, table, wrapped
from simflow.results.design import DesignResult, FabricDesign, PriceCase
from simflow.units import counted, format_seconds, format_time, format_usd

PRICE_HEADER = (">switches", ">optics, cables", ">GPUs, NICs", "the choice", "the best")
_OPTIONS_KEY = "Options that build each. For the same time, add the others that you gave here:"


def design_text(result: DesignResult) -> list[str]:
    rows = frontier_rows(result)
    lines = [*wrapped(search_summary(result)), ""]
    lines += table(frontier_header(result), rows)
    lines += [*wrapped(key_text(result)), "", *wrapped(choice_text(result))]
    lines += [*wrapped(prices_text(result)), "", _OPTIONS_KEY]
    for name, design in numbered(result).items():
        lines += command_lines(printable(design.options), f"{name}: ")
    return lines


def numbered(result: DesignResult) -> dict[str, FabricDesign]:
    frontier = (each for each in result.designs if each.on_frontier)
    return {str(number): each for number, each in enumerate(frontier, 1)}


def search_summary(result: DesignResult) -> str:
    return (
        f"The frontier of {counted(result.considered, 'fabric')} for {result.work} on "
        f"{result.gpus:,} x {result.gpu_type}. Bounds left {result.simulated:,} to simulate."
    )


def frontier_header(result: DesignResult) -> list[str]:
    first = result.designs[0]
    work = ">$/M tokens" if first.usd_per_million_tokens is not None else ">work's cost"
    header = [" ", "fabric", ">switches", ">cost", ">kW", ">time", ">1% failed"]
    is_priced = (first.usd_per_million_tokens, first.relative_cost) != (None, None)
    return [*header, *[work] * is_priced, "limited by"]


def frontier_rows(result: DesignResult) -> list[list[str]]:
    return [
        [name + " *" * (each == result.choice), *design_cells(each)]
        for name, each in numbered(result).items()
    ]


def design_cells(design: FabricDesign) -> list[str]:
    loss = "cut" if design.failure_loss is None else f"{-design.failure_loss:+z.1%}"
    cells = [shape_text(design), f"{design.switches:,}", format_usd(design.cost_usd)]
    cells += [f"{design.power_kw:,.0f}", duration(design.time_s), loss * design.on_frontier]
    if design.usd_per_million_tokens is not None:
        cells.append(f"{design.usd_per_million_tokens:#.4g}")
    elif design.relative_cost is not None:
        cells.append(f"{design.relative_cost - 1:+.1%}")
    return [*cells, design.limit]


def duration(time_s: float) -> str:
    return format_seconds(time_s) if time_s >= 0.01 else format_time(time_s * 1e6)


def shape_text(design: FabricDesign) -> str:
    ratios = [design.oversubscription, *[design.spine_oversubscription] * (design.tiers == 3)]
    is_dragonfly = design.family == "dragonfly"
    parts = {
        design.family: True,
        counted(design.tiers, "tier"): not is_dragonfly,
        f"{design.switch_ports} ports": True,
        f"{design.planes} planes": design.planes > 1,
        f"pods of {design.pod_gpus or 0:,}": design.pod_gpus,
        " and ".join(f"{ratio:g}:1" for ratio in ratios): design.tiers > 1 or is_dragonfly,
        design.routing: True,
    }
    return ", ".join(text for text, applies in parts.items() if applies)


def key_text(result: DesignResult) -> str:
    text = "Cost and power are the network's. 1% failed is the change in speed with that share of "
    text += "the links between switches down, and at least one, for one --seed."
    if result.gpu_usd is None:
        return text
    of_tokens = result.designs[0].usd_per_million_tokens is not None
    return (
        f"{text} The cost of {'tokens' if of_tokens else 'the work'} is that of buying the network "
        f"and GPUs at {format_usd(result.gpu_usd)}"
        f"{f', over {result.years:g} years' if of_tokens else ', beside the least'}."
    )


def choice_text(result: DesignResult) -> str:
    if (choice := result.choice) is None:
        return "No design is within the budget."
    fastest = [*numbered(result).values()][-1]
    text = f"Choose {name_of(result, choice.options)}, for {result.goal}."
    if choice == fastest:
        text += " No fabric is faster."
    else:
        saved = format_usd(fastest.cost_usd - choice.cost_usd)
        text += f" It takes {choice.slowdown:.1%} longer than the fastest, and saves {saved}."
    for routing, time_s in result.choice_time_s.items():
        if routing != choice.routing:
            text += f" With --routing {routing} it takes {time_s / choice.time_s - 1:z.1%} longer."
    return text


def prices_text(result: DesignResult) -> str:
    if result.choice is None:
        return ""
    cases = result.price_cases
    if result.survives_prices:
        return f"It survives prices that are off by half: it wins all {len(cases)} extreme cases."
    lost = [case for case in cases if not case.holds]
    text = f"It does not survive prices that are off by half: it loses {len(lost)} of {len(cases)} "
    worst = max(lost, key=lambda case: case.regret or 0)
    outcomes = [f"is over the budget in {n}" for n in [sum(c.regret is None for c in lost)] if n]
    if worst.regret and worst.best:
        outcomes.append(
            f"at worst its {result.measure} is {worst.regret:.1%} above that of "
            f"{name_of(result, worst.best)}"
        )
    return f"{text}extreme cases{', and ' if outcomes else ''}{', and '.join(outcomes)}."


def price_rows(result: DesignResult) -> Iterator[list[str]]:
    for case in result.price_cases:
        factors = [f"x {each:g}" for each in (case.switches, case.links, case.servers)]
        yield [
            *factors,
            _outcome(case, result),
            name_of(result, case.best) if case.best else "none",
        ]


def _outcome(case: PriceCase, result: DesignResult) -> str:
    if case.regret is None:
        return "is over the budget"
    return "holds" if case.holds else f"has {case.regret:.1%} more {result.measure}"


def name_of(result: DesignResult, options: str) -> str:
    names = (name for name, each in numbered(result).items() if each.options == options)
    return next((f"design {name}" for name in names), options)
