"""Notes on what is legal in a fabric but may be a fault, or a slip in editing its file."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from simflow.topology.connectivity import Regions, components
from simflow.topology.fabric import Fabric
from simflow.topology.links import Links, Tier
from simflow.topology.naming import Namer, name_ids
from simflow.units import counted

_MOST_LINKS_NAMED = 5
_MOST_DOMAINS_TRIED = 16
_LONG_LINK_RATIO = 100
_LEAST_BUNDLED_FRACTION = 0.25
_LINK_NOUNS = {Tier.INTRA: "in-server link", Tier.NIC: "NIC link", Tier.UPLINK: "switch link"}


def irregularities(
    fabric: Fabric, links: Links, domain: NDArray[np.int32], regions: Regions
) -> Iterator[str]:
    """For a connected fabric, given each GPU's NVLink domain."""
    yield from _missing_routes(fabric, links, domain)
    if fabric.names and fabric.names.switches:
        return  # The audit says the rest, and servers are as the options describe them.
    yield from _missing_nics(Namer(fabric), links, domain)
    yield from _domains_unlike_servers(fabric, links, domain)
    yield from _uneven_links(fabric, links, regions.is_site_link)
    # A dragonfly has parallel links by design, and so has a generated GPU with several NICs.
    if fabric.path is not None and not fabric.switches_per_group:
        yield from _parallel_links(fabric, regions)
    if len(unused := np.flatnonzero(regions.tier < 0)):
        yield f"No server reaches {name_ids(unused, 'switch', 'switches')}."


def _missing_routes(fabric: Fabric, links: Links, domain: NDArray[np.int32]) -> Iterator[str]:
    """Two domains that share no network, though a third may be on the networks of both."""
    gpus, name = len(domain), Namer(fabric)
    ends = links.head[::2], links.head[1::2]
    low, high = np.minimum(*ends), np.maximum(*ends)
    network = components(len(fabric.node_kind), low[low >= gpus], high[low >= gpus])
    is_port = (low < gpus) & (high >= gpus)
    port_domain, port_network = domain[low[is_port]], network[high[is_port]]
    # Trying every pair is quadratic. One of a stranded pair is off the largest network.
    on_largest = port_domain[port_network == np.bincount(port_network, minlength=1).argmax()]
    for one in np.setdiff1d(domain, on_largest)[:_MOST_DOMAINS_TRIED]:
        reached = port_domain[np.isin(port_network, port_network[port_domain == one])]
        if len(far := np.flatnonzero(~np.isin(domain, np.r_[one, reached]))):
            yield (
                f"{name.gpus(np.flatnonzero(domain == one))} can reach {name.gpus(far)} only "
                "through the GPUs of another server, which do not forward. Traffic between them "
                "is an error."
            )
            return


def _missing_nics(name: Namer, links: Links, domain: NDArray[np.int32]) -> Iterator[str]:
    lacks_nic = np.isin(domain, domain[links.nic_user])
    lacks_nic[links.nic_user] = False
    if domain.any() and lacks_nic.any():
        yield (
            f"There is no NIC on {name.gpus(np.flatnonzero(lacks_nic))}. Collectives detour "
            "over NVLink to a neighbour's NIC."
        )


def _domains_unlike_servers(
    fabric: Fabric, links: Links, domain: NDArray[np.int32]
) -> Iterator[str]:
    gpu, per_server = np.arange(len(domain)), fabric.gpus_per_server
    split = np.unique(gpu[domain != domain[gpu - gpu % per_server]] // per_server)
    if len(split) and links.is_intra.any():
        yield (
            f"NVLink does not join all the GPUs of {Namer(fabric).servers(split)}, so "
            f"some use the network to reach each other. A server is taken to have {per_server}."
        )
    stated = fabric.nvlink_domain or per_server
    if len(strays := np.flatnonzero(domain // stated != gpu // stated)):
        joined = np.flatnonzero(domain == domain[strays[0]])
        yield (
            f"NVLink joins {Namer(fabric).gpus(joined)}, across servers of {per_server}. If that "
            "is not "
            "meant, check the header's GPUs per server, and that NVSwitches are listed first."
        )


def _uneven_links(fabric: Fabric, links: Links, is_site_link: NDArray[np.bool_]) -> Iterator[str]:
    kinds = {noun: (links.tier[::2] == tier) & ~is_site_link for tier, noun in _LINK_NOUNS.items()}
    for noun, is_of_kind in (kinds | {"site link": is_site_link}).items():
        if not len(cables := np.flatnonzero(is_of_kind)):
            continue
        gbps, latency_us = links.gbps[2 * cables], links.latency_us[2 * cables]
        usual_gbps = np.sort(gbps)[len(cables) // 2]
        usual_us = np.sort(latency_us)[(len(cables) - 1) // 2]
        if (is_slow := gbps < usual_gbps * (1 - 1e-6)).any():
            named = name_links(fabric, cables[is_slow], gbps[is_slow], "Gbps")
            yield f"{counted(is_slow.sum(), noun)} below the usual {usual_gbps:g}Gbps: {named}."
        if usual_us and (is_long := latency_us >= usual_us * _LONG_LINK_RATIO).any():
            named = name_links(fabric, cables[is_long], latency_us[is_long], "us")
            yield f"{counted(is_long.sum(), noun)} far above the usual {usual_us:g}us: {named}."


def _parallel_links(fabric: Fabric, regions: Regions) -> Iterator[str]:
    low, high = np.sort(fabric.cables.ends, axis=1).astype(np.int64).T
    is_repeat = np.ones(len(low), np.bool_)
    is_repeat[np.unique(low * len(fabric.node_kind) + high, return_index=True)[1]] = False
    # Parallel links are by design between sites, and where they fill the top tier's ports.
    is_repeat &= ~regions.is_site_link
    tier = regions.tier
    to_top = (tier[low] + tier[high] == 2 * tier.max() - 1) & (tier.max() > 1)
    if np.count_nonzero(is_repeat & to_top) >= max(2, _LEAST_BUNDLED_FRACTION * to_top.sum()):
        is_repeat &= ~to_top
    if len(repeats := np.flatnonzero(is_repeat)):
        named = name_links(fabric, repeats, fabric.cables.gbps[repeats], "Gbps")
        yield (
            f"{counted(len(repeats), 'link')} parallel to an earlier one, and taken as extra "
            f"capacity: {named}."
        )


def name_links(
    fabric: Fabric, cables: NDArray[np.intp], values: NDArray[np.float64], unit: str = ""
) -> str:
    """`11-18 (100Gbps), 12-18 (50Gbps) and 3 more`."""
    shown = zip(fabric.cables.ends[cables[:_MOST_LINKS_NAMED]], values, strict=False)
    named = ", ".join(f"{a}-{b} ({value:g}{unit})" for (a, b), value in shown)
    others = len(cables) - _MOST_LINKS_NAMED
    return f"{named} and {others:,} more" if others > 0 else named
