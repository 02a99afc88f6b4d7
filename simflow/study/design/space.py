"""The fabrics that a search may choose from, each with its bill."""

import math
import shlex
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple, cast

from simflow.engine.settings import OnProgress
from simflow.errors import InputError, quoted
from simflow.hardware.prices import Prices, nominal_gbps
from simflow.names import Family, NicKind, Routing, flag, folded, unknown_name
from simflow.topology.bill import Bill, bill_of
from simflow.topology.dragonfly import plan_groups
from simflow.topology.generate import fabric_of, plan_network, servers_of
from simflow.topology.links import links_of
from simflow.topology.merging import Merging
from simflow.topology.options import Design, FabricOptions

Values = dict[str, Any]

MAX_COMBINATIONS = 20_000
SEARCHED = (
    *("family", "planes", "switch_ports", "oversubscription"),
    *("tiers", "pod_gpus", "spine_oversubscription", "routing"),
)
_OF_PODS = ("tiers", "pod_gpus", "spine_oversubscription")
_NEEDLESS = (("planes", "1"), ("oversubscription", "1"), ("spine_oversubscription", "1"))
_TREES = (Family.RAIL, Family.NON_RAIL, Family.RAIL_ONLY)
_PORTS, _PORTS_AT_800G = (64, 128), (64, 144)  # Those of switches that are on sale.
_POD_COUNTS, _SMALLEST_POD_GPUS = (2, 4, 8, 16), 256


class Wiring(NamedTuple):
    options: Values
    """All that build it, but for the GPUs."""
    design: Design
    tiers: int
    keys: Mapping[Merging, Hashable]
    """Equal for wirings that are the same once they are merged like this."""


@dataclass(frozen=True, eq=False)
class FabricCandidate:
    wiring: Wiring
    routing: Routing
    bill: Bill

    @property
    def cents(self) -> int:
        return round(100 * self.bill.cost_usd)

    @property
    def options(self) -> str:
        given = {"gpus": self.wiring.design.gpus, **self.wiring.options, "routing": self.routing}
        words = ([flag(name)] + [str(value)] * (value is not True) for name, value in given.items())
        return shlex.join(word for own in words for word in own)


def searched_values(given: Mapping[str, Any] | Iterable[str]) -> dict[str, list[Any]]:
    """From a mapping to lists, or from texts like `planes=1,2`."""
    if not isinstance(given, Mapping):
        texts = [given] if isinstance(given, str) else [*given]
        for text in (text for text in texts if "=" not in text):
            raise InputError(f"--search is {quoted(text)}", "Write it like oversubscription=1,2,3")
        given = dict(text.split("=", 1) for text in texts)
    names, values = {folded(name): name for name in SEARCHED}, {}
    for name, own in given.items():
        if folded(name) not in names:
            raise unknown_name("option to search", name, SEARCHED)
        listed = own if isinstance(own, list | tuple) else str(own).split(",")
        if not listed:
            raise InputError(f"--search gives no value for {name}", "List at least one")
        values[names[folded(name)]] = [str(each).strip() for each in listed]
    return values


class FabricSpace:
    """Each option in `fixed` stays, each in `lists` takes those values, and the rest the usual."""

    def __init__(
        self, design_with: Callable[[FabricOptions], Design], fixed: Values, lists: Values
    ) -> None:
        for name in fixed.keys() & lists.keys():
            raise InputError(f"{flag(name)} is both given and searched", "Drop one")
        self._design_with, self._fixed = design_with, {"fill_ports": True} | fixed
        self._lists = {name: [fixed[name]] for name in SEARCHED if name in fixed} | lists
        self._fixed = {k: v for k, v in self._fixed.items() if k not in SEARCHED and v is not False}
        self.plain = design_with(cast(FabricOptions, self._fixed))
        if math.prod(map(len, self._lists.values())) > MAX_COMBINATIONS:
            raise InputError(f"--search has over {MAX_COMBINATIONS:,} combinations", "List fewer")
        for name, values in self._lists.items():  # A bad combination is only left out.
            for value in values:
                Routing.parse(value) if name == "routing" else self._design({name: value})
        self._refusal: InputError | None = None

    def candidates(self, prices: Prices, on_progress: OnProgress) -> list[FabricCandidate]:
        """The simpler wirings come first, each with its better routings first."""
        planned: dict[Hashable, Wiring] = {}
        for below in self._lower_tiers():
            for own in self._planned(below):
                planned.setdefault(own.keys[Merging.BY_TIER], own)
        if not planned:
            raise self._refusal or InputError("these options allow no fabric", "Fix fewer")
        found = []
        for number, wiring in enumerate(planned.values()):
            fabric = fabric_of(design := wiring.design)
            bill = bill_of(fabric, links_of(fabric), prices)
            usual = [Routing.ADAPTIVE] * (wiring.tiers > 1) + [Routing.ECMP]
            usual = [Routing.ADAPTIVE] if design.family is Family.DRAGONFLY else usual
            routings = dict.fromkeys(map(Routing.parse, self._lists.get("routing", usual)))
            found += [
                FabricCandidate(wiring, routing, bill)
                for routing in sorted(routings, key=lambda each: not each.sprays)
            ]
            on_progress("Pricing fabrics", number / len(planned))
        return found

    def _design(self, options: Values) -> Design:
        return self._design_with(cast(FabricOptions, self._fixed | options))

    def _lower_tiers(self) -> Iterator[Values]:
        plain, lists = self.plain, self._lists
        families = [*_TREES, *[Family.DRAGONFLY] * (plain.nic_kind is NicKind.SLINGSHOT)]
        nic_gbps = nominal_gbps(plain.nic_gbps * plain.shape.leaf_sets)
        for planes, family, ratio in product(
            lists.get("planes", (1, 2, 4)),
            lists.get("family", families),
            lists.get("oversubscription", (1, 2, 3, 7)),
        ):
            lanes = plain.shape.leaf_sets * int(planes)
            usual = [ports * lanes for ports in (_PORTS_AT_800G if nic_gbps > 400 else _PORTS)]
            for ports in lists.get("switch_ports", usual):
                own = {"family": family, "planes": planes, "switch_ports": ports}
                yield own | {"oversubscription": ratio}

    def _planned(self, below: Values) -> Iterator[Wiring]:
        """Where two tiers are enough, a third would only add cost, so it must be asked for."""
        fewest = self._plan(below)
        if fewest and fewest.tiers < 3 and not self._lists.keys() & _OF_PODS:
            yield fewest
            return
        plain = self.plain
        site_gpus = plain.gpus // plain.sites.count
        pods = [site_gpus // count for count in _POD_COUNTS if site_gpus % count == 0]
        pods = [
            size for size in pods if size >= _SMALLEST_POD_GPUS and size % plain.nvlink_domain == 0
        ]
        for tiers, pod_gpus, ratio in product(
            self._lists.get("tiers", [None]),
            self._lists.get("pod_gpus", [None, *pods]),
            self._lists.get("spine_oversubscription", (None, 3, 7)),
        ):
            above = {"tiers": tiers, "pod_gpus": pod_gpus, "spine_oversubscription": ratio}
            if planned := self._plan(below | above):
                yield planned

    def _plan(self, options: Values) -> Wiring | None:
        options = {k: v for k, v in (self._fixed | options).items() if v is not None}
        options = {k: v for k, v in options.items() if (k, str(v)) not in _NEEDLESS}
        try:
            design = self._design(options)
            if design.family is Family.DRAGONFLY:
                groups = plan_groups(design, servers_of(design))[0]
                return Wiring(options, design, 1, {Merging.BY_TIER: groups})
            network = plan_network(design, servers_of(design))[0]
        except InputError as error:
            self._refusal = self._refusal or error
            return None
        tiers = 3 if network.pods else 2 if network.spines_per_pod else 1
        whole = design.family is Family.RAIL_ONLY and design.nics_per_server > 1, design.shape.split
        leaves = whole, hash(network.leaf_of_nic.tobytes()), network.uplinks_per_leaf
        exact = leaves, network.switch_ports, network.spines_per_pod, network.pods
        keys = {Merging.ALL: whole, Merging.ABOVE_LEAVES: leaves, Merging.BY_TIER: exact}
        return Wiring(options, design, tiers, keys)
