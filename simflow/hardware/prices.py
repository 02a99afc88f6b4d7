"""What parts cost and draw: a user's quotes, over a built-in table of rough figures."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import Field, field_validator, model_validator

from simflow.errors import InputError, quoted
from simflow.files import StrPath
from simflow.hardware.validation import Record, TomlFile
from simflow.names import folded
from simflow.units import parse_speed_gbps

PRICES_FORMAT_VERSION = 1
_ANY = "any"
_SLOWEST_GBPS = 25

Amount = Annotated[float | None, Field(default=None, ge=0, le=1e12)]


def nominal_gbps(gbps: float) -> float:
    """The speed of the parts that a link needs: 25, 50, 100, 200 and so on."""
    return float(_SLOWEST_GBPS * 2 ** max(0, math.ceil(math.log2(gbps / _SLOWEST_GBPS) - 1e-6)))


class LinkPrices(Record):
    switch_ports: int | None = Field(default=None, ge=1, le=1 << 20)
    """Of the switch that the next two are for. Other sizes cost and draw in proportion."""
    switch_usd: Amount
    switch_w: Amount
    nic_usd: Amount
    nic_w: Amount
    optic_usd: Amount
    optic_w: Amount
    twin_port: bool | None = None
    """Whether a switch takes one optic for two links."""
    twin_optic_usd: Amount
    twin_optic_w: Amount
    copper_usd: Amount
    nic_fibre_usd: Amount
    switch_fibre_usd: Amount

    @model_validator(mode="after")
    def _knows_its_switch(self) -> "LinkPrices":
        if self.switch_ports is None and (self.switch_usd, self.switch_w) != (None, None):
            raise InputError("a switch's price or power needs its size", "Add switch_ports")
        return self

    def of(self, key: str) -> float | None:
        """Those of a switch are for one port."""
        value: float | None = getattr(self, key)
        is_whole = value is not None and key in ("switch_usd", "switch_w")
        return (value or 0) / (self.switch_ports or 1) if is_whole else value


class GpuPrices(Record):
    usd: Amount
    hour_usd: Amount


class PriceList(Record):
    date: str | None = Field(default=None, max_length=40)
    source: str = ""
    years: float | None = Field(default=None, ge=0.01, le=100)
    link: Mapping[str, LinkPrices] = {}
    gpu: Mapping[str, GpuPrices] = {}

    @field_validator("date", mode="before")
    @classmethod
    def _as_text(cls, date: Any) -> str:
        return str(date)

    @field_validator("link")
    @classmethod
    def _by_speed(cls, given: Mapping[str, LinkPrices]) -> Mapping[str, LinkPrices]:
        tables: dict[str, LinkPrices] = {}
        for name, table in given.items():
            speed = name if name == _ANY else f"{nominal_gbps(parse_speed_gbps(name)):g}"
            if tables.setdefault(speed, table) is not table:
                raise InputError(f"{quoted(name)} is a second table for {speed}Gbps", "Keep one")
        return tables


class Price(NamedTuple):
    value: float
    is_quoted: bool = False
    scaled_from_gbps: float | None = None


@dataclass(frozen=True)
class Prices:
    quotes: PriceList

    def link(self, key: str, gbps: float) -> Price:
        """A speed that nobody prices takes the nearest built-in one, in proportion."""
        for listed in (self.quotes, built_in_prices()):
            for table in filter(None, map(listed.link.get, (f"{gbps:g}", _ANY))):
                if (value := table.of(key)) is not None:
                    return Price(value, listed is self.quotes)
        known = {
            float(speed): value
            for speed, table in built_in_prices().link.items()
            if (value := table.of(key)) is not None
        }
        nearest = min(known, key=lambda speed: abs(math.log(speed / gbps)))
        return Price(known[nearest] * gbps / nearest, scaled_from_gbps=nearest)

    def gpu(self, key: str, gpu_type: str) -> Price | None:
        for listed in (self.quotes, built_in_prices()):
            for name, table in listed.gpu.items():
                if folded(name) == folded(gpu_type) and getattr(table, key) is not None:
                    return Price(getattr(table, key), listed is self.quotes)
        return None

    def gpu_notes(self, key: str, gpu_type: str) -> list[str]:
        price = self.gpu(key, gpu_type)
        if not self.quotes.gpu or (price and price.is_quoted):
            return []
        return [f"No GPU quote of --prices applies: it has no {key} under [gpu.{gpu_type}]."]

    @property
    def years(self) -> float:
        return self.quotes.years or built_in_prices().years or 0


@cache
def built_in_prices() -> PriceList:
    return _read(Path(__file__).parent / "data" / "prices.toml")


def load_prices(path: StrPath | None) -> Prices:
    return Prices(PriceList() if path is None else _read(path))


def _read(path: StrPath) -> PriceList:
    file = TomlFile(path, PRICES_FORMAT_VERSION)
    if not file.values:
        raise InputError("this file sets no price", "Add a table such as [link.400]", path)
    return file.build(PriceList)
