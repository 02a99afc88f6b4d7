"""`simflow.design`."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from simflow.analysis.whole_run import DAY_S
from simflow.engine.settings import OnProgress, Settings, ignore_progress
from simflow.errors import InputError
from simflow.files import StrPath
from simflow.hardware.prices import Price, built_in_prices, load_prices
from simflow.hardware.validation import Ratio, Record
from simflow.results.design import DesignResult, FabricDesign
from simflow.study.design.choice import USUAL_SLOWDOWN, Goal, price_cases
from simflow.study.design.frontier import FabricSearch
from simflow.study.design.space import FabricCandidate, FabricSpace, searched_values
from simflow.study.design.work import Timed, work_of
from simflow.topology.options import Design
from simflow.units import format_usd, parse_count
from simflow.workload.simai.layers import Workload

MAX_DESIGNED_GPUS = 1 << 17
_YEAR_S = 365.25 * DAY_S

_Usd = Annotated[float, BeforeValidator(lambda usd: parse_count(str(usd).removeprefix("$")))]


class _Asked(Record):
    budget: _Usd | None = Field(ge=0, le=1e15)
    slowdown: Ratio | None = Field(ge=0, lt=1)
    gpu_usd: _Usd | None = Field(ge=0, le=1e9)


def design(
    workload: Workload | None = None,
    settings: Settings | None = None,
    *,
    collective: str | None = None,
    size: int | str | None = None,
    budget: float | str | None = None,
    slowdown: float | str | None = None,
    prices: StrPath | None = None,
    gpu_usd: float | str | None = None,
    search: Mapping[str, Any] | Iterable[str] = (),
    exhaustive: bool = False,
    on_progress: OnProgress = ignore_progress,
    **options: Any,
) -> DesignResult:
    """Search fabrics for the frontier of cost against time, and choose one.

    Parameters
    ----------
    workload : A SimAI workload to design for. Or give a training job in `options`, or else:
    collective, size : One collective on all the GPUs, as for `bench`.
    settings, on_progress : As for `bench`. A `routing` that is given stays fixed.
    budget : Choose the fastest network that costs at most this many dollars, such as "50M".
    slowdown : Or the cheapest within this share of the fastest, such as "2%". With neither, the
        choice has the least cost for the work, GPUs included.
    prices, gpu_usd : A TOML file of quotes, and the price of a GPU with its share of a server.
    search : The values to try, like `{"planes": [1, 2]}`, in place of the usual ones.
    exhaustive : Simulate every fabric in full, with no bounds.
    **options : `gpus`, those of `build_fabric`, and those of `train`. Each stays as given.

    Returns
    -------
    The fabrics in `designs`, cheapest first, the `choice`, and whether it survives other prices.

    Raises
    ------
    InputError
        If an option or a file is bad, or the options allow no fabric.

    Examples
    --------
    >>> import simflow
    >>> found = simflow.design(collective="allreduce", size="1G", gpus=1024, slowdown="1%")
    >>> found.choice.family, found.choice.switches
    ('rail-only', 8)
    """
    given: dict[str, Any] = {"budget": budget, "slowdown": slowdown, "gpu_usd": gpu_usd}
    asked, quotes = _Asked(**given), load_prices(prices)
    _check_request(asked, settings := settings or Settings(), options)
    work = work_of(workload, collective, size, settings, options)
    routing = {"routing": settings.routing} if "routing" in settings.model_fields_set else {}
    space = FabricSpace(work.design_with, work.hardware | routing, searched_values(search))
    _check_size(plain := space.plain)
    candidates = space.candidates(quotes, on_progress)

    price = quotes.gpu("usd", plain.gpu_type.name)
    price = price if asked.gpu_usd is None else Price(asked.gpu_usd, is_quoted=True)
    has_aim = price or asked.budget is not None or asked.slowdown is not None
    searcher = FabricSearch(work, exhaustive, on_progress)
    frontier, timed = searcher.frontier(candidates), searcher.timed
    if not (fastest_s := timed[frontier[-1]].time_s):
        raise InputError("this work takes no time", "Give a larger size, or more GPUs")
    unit, gpus_usd = "a token" if work.tokens else "the work", price and price.value * plain.gpus
    goal = Goal(
        asked.budget, asked.slowdown if has_aim else USUAL_SLOWDOWN, gpus_usd, unit, fastest_s
    )
    chosen = goal.choice(frontier, searcher)
    cases = [*price_cases(goal, chosen, candidates, searcher)] if chosen else []
    twins = [each for each in candidates if chosen and each.wiring is chosen.wiring]
    by_routing_s = {each.routing.value: searcher.time(each).time_s for each in twins}
    losses = dict(zip(frontier, searcher.failure_losses(frontier), strict=True))
    listed = [each for each in timed if each in losses or _is_beaten(each, frontier, timed)]
    listed.sort(key=lambda each: (each.cents, timed[each].time_s))
    usd = {
        each: goal.cluster_usd(each) * timed[each].time_s / _YEAR_S / quotes.years
        for each in listed
    }
    rows = {
        each: FabricDesign(
            **_traits(each),
            time_s=timed[each].time_s,
            slowdown=timed[each].time_s / fastest_s - 1,
            on_frontier=each in losses,
            limit=timed[each].limit,
            failure_loss=losses.get(each),
            usd_per_million_tokens=1e6 * usd[each] / work.tokens if price and work.tokens else None,
            relative_cost=usd[each] / min(usd.values()) if price and min(usd.values()) else None,
        )
        for each in listed
    }
    shown = chosen or frontier[0]
    notes = [*timed[shown].notes, *shown.bill.notes, *_notes(frontier, chosen, price)]
    notes += quotes.gpu_notes("usd", plain.gpu_type.name) if asked.gpu_usd is None else []
    if price and (settings.job_gpus or plain.gpus) < plain.gpus:
        notes.append(f"The work is charged for all {plain.gpus:,} GPUs, the idle ones too.")
    return DesignResult(
        work=work.title,
        gpus=plain.gpus,
        gpu_type=plain.gpu_type.name,
        considered=len(candidates),
        simulated=len(timed),
        designs=[*rows.values()],
        goal=str(goal),
        measure=goal.measure,
        choice=rows[chosen] if chosen else None,
        choice_time_s=by_routing_s,
        survives_prices=all(case.holds for case in cases) if chosen else None,
        price_cases=cases,
        gpu_usd=price and price.value,
        years=quotes.years,
        warnings=[*dict.fromkeys(notes)],
        inputs=[*work.inputs],
    )


def _check_request(asked: _Asked, settings: Settings, options: Mapping[str, Any]) -> None:
    if asked.budget is not None and asked.slowdown is not None:
        raise InputError("--budget and --slowdown each make the choice", "Drop one")
    if settings.has_faults:
        cause = "a design is for a healthy fabric, and shows its loss with 1% of links failed"
        raise InputError(cause, "Give the faults to another command, with a design's options")
    if options.get("template"):
        raise InputError("--template leaves nothing to design", "Drop it")


def _check_size(plain: Design) -> None:
    if plain.gpus > MAX_DESIGNED_GPUS:
        cause = f"{plain.gpus:,} GPUs are over the limit of {MAX_DESIGNED_GPUS:,} for a design"
        raise InputError(cause, "Design one site, or compare a few fabrics with sweep")


def _is_beaten(
    one: FabricCandidate, frontier: list[FabricCandidate], timed: Mapping[FabricCandidate, Timed]
) -> bool:
    """As opposed to tied."""
    own = one.cents, timed[one].time_s
    rivals = ((each.cents, timed[each].time_s) for each in frontier)
    return any(rival != own and rival[0] <= own[0] and rival[1] <= own[1] for rival in rivals)


def _traits(candidate: FabricCandidate) -> dict[str, Any]:
    own, pod = candidate.wiring.design, candidate.wiring.design.servers_per_pod
    return {
        "options": candidate.options,
        "family": own.family,
        "tiers": candidate.wiring.tiers,
        "switch_ports": own.switch_ports,
        "planes": own.shape.planes,
        "pod_gpus": pod and pod * own.gpus_per_server,
        "oversubscription": own.oversubscription or 1,
        "spine_oversubscription": own.spine_oversubscription,
        "routing": candidate.routing,
        **candidate.bill.model_dump(
            include={"switches", "cables", "optics", "cost_usd", "power_kw"}
        ),
    }


def _notes(
    frontier: list[FabricCandidate], chosen: FabricCandidate | None, price: Price | None
) -> Iterator[str]:
    if chosen is None:
        least = format_usd(frontier[0].bill.cost_usd)
        yield f"No network is within the budget: the cheapest costs {least}."
    if price is None:
        yield "This GPU type has no built-in price. With --gpu-usd, the choice counts idle GPUs."
    elif not price.is_quoted:
        yield (
            f"A GPU with its share of a server is put at {format_usd(price.value)}, a rough figure "
            f"of {built_in_prices().date} (--gpu-usd)."
        )
    if any(each.routing.sprays for each in frontier):
        yield "Adaptive routing has no price here. If your switches lack it, give --routing ecmp."
    if any(each.wiring.design.shape.split > 1 for each in frontier):
        yield "Splitting ports into planes has no price here. If your NICs cannot, give --planes 1."
    yield (
        "The choice is for this work alone, on the whole fabric. Other jobs may need more of the "
        "network, and no measurement checks the differences between fabrics."
    )
