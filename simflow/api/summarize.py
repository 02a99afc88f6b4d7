"""`simflow.summarize`."""

from simflow.files import StrPath
from simflow.hardware.prices import load_prices
from simflow.topology.fabric import Fabric
from simflow.topology.summary import FabricSummary, Finding, summary_of


def summarize(fabric: Fabric, prices: StrPath | None = None) -> FabricSummary:
    """Count and price a fabric's parts, work out its bandwidth, and audit its cabling.

    Parameters
    ----------
    fabric : Fabric
        From `build_fabric` or `read_topology`.
    prices : str or path
        A TOML file of quotes, for the `bill`. What it leaves out has rough built-in prices.

    Returns
    -------
    FabricSummary
        The figures that `simflow topo` prints, with `findings` ranked by what they cost.

    Raises
    ------
    InputError
        If some GPUs of a SimAI topology cannot reach the others, or `prices` is bad.

    Examples
    --------
    >>> import simflow
    >>> summary = simflow.summarize(simflow.build_fabric(2048, oversubscription=4))
    >>> summary.tiers, summary.bisection_fraction
    (2, 0.25)
    """
    summary, defects = summary_of(fabric, load_prices(prices))
    if not defects:
        return summary
    from simflow.analysis.cabling import costs_gbps  # The engine takes a second to load.

    defects.sort(key=lambda defect: -len(defect.added))  # For those that cost the same.
    findings = [
        Finding(kind=kind, where=where, summary=text, cost_gbps=cost_gbps, switches=list(switches))
        for (kind, where, text, switches, *_), cost_gbps in zip(
            defects, costs_gbps(fabric, defects), strict=True
        )
    ]
    findings.sort(key=lambda finding: -(finding.cost_gbps or 0))
    return summary.model_copy(update={"findings": findings})
