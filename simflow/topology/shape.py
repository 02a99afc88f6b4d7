"""The families of network, SimAI's templates, and the file names that SimAI gives them."""

from dataclasses import dataclass, replace

from simflow.names import Family, Template


@dataclass(frozen=True)
class Shape:
    family: Family
    dual_tor: bool = False
    """Each NIC has two ports, cabled to the same place in two sets of leaves."""
    dual_plane: bool = False
    """Each of the two sets of leaves has spines of its own."""
    template: Template | None = None
    split: int = 1
    """Each NIC is split into this many ports, each on a network of its own."""

    @property
    def leaf_sets(self) -> int:
        return 2 if self.dual_tor else self.split

    @property
    def planes(self) -> int:
        return 2 if self.dual_plane else self.split

    @property
    def sets_per_plane(self) -> int:
        return self.leaf_sets // self.planes

    def __str__(self) -> str:
        doubled = " dual-plane" if self.dual_plane else " dual-ToR" if self.dual_tor else ""
        planes = f" {self.split}-plane" if self.split > 1 else doubled
        return f"{self.family}{planes} {self.template or ''}".rstrip()


@dataclass(frozen=True)
class Sizing:
    """The figures that a template sets, with the values of SimAI's generator without one."""

    gpus: int = 32
    nic_gbps: float = 400
    uplink_gbps: float = 400
    nics_per_leaf: int = 64
    spines: int = 64
    leaves_per_spine: int = 64


def template_shape(template: Template, dual_tor: bool, dual_plane: bool) -> Shape:
    """A template's shape, which follows `dual_tor` and `dual_plane` only where it has a choice."""
    return {
        Template.SPECTRUM_X: Shape(Family.RAIL, False, False, template),
        Template.ALIBABA_HPN: Shape(Family.RAIL, True, dual_plane, template),
        Template.DCN_PLUS: Shape(Family.NON_RAIL, dual_tor, False, template),
    }[template]


def sizing_of(shape: Shape) -> Sizing:
    sizing = {
        None: Sizing(),
        Template.SPECTRUM_X: Sizing(gpus=4096),
        Template.ALIBABA_HPN: Sizing(gpus=15360, spines=120, leaves_per_spine=240 // shape.planes),
        Template.DCN_PLUS: Sizing(gpus=512, spines=8, leaves_per_spine=8),
    }[shape.template]
    if shape.template and shape.dual_tor:
        return replace(sizing, nic_gbps=200, nics_per_leaf=128)
    return sizing


def spine_load(shape: Shape, leaves_per_set: int) -> int:
    """The leaves that SimAI counts against `leaves_per_spine`: on rails, those of one set only."""
    return leaves_per_set * (1 if shape.family is Family.RAIL else shape.leaf_sets)


def simai_file_name(shape: Shape, gpus: int, gpus_per_server: int, nic: str, gpu_name: str) -> str:
    size, hardware = f"{gpus}g_{gpus_per_server}gps", f"{nic}_{gpu_name}"
    tors = "DualToR" if shape.dual_tor else "SingleToR"
    if shape.template is Template.DCN_PLUS:
        return f"{shape.template}{tors}_{size}_{hardware}"
    if shape.family is Family.RAIL_ONLY:
        return f"Rail_Only_{size}_{tors}{'_DualPlane' * shape.dual_plane}_{hardware}"
    if shape.family is Family.NON_RAIL:
        return f"No_Rail_Opti_{size}_{tors}{'_DualPlane' * shape.dual_plane}_{hardware}"
    if shape.dual_tor:
        planes = "DualPlane" if shape.dual_plane else "SinglePlane"
        return f"{shape.template or 'Rail_Opti'}_{size}_{tors}_{planes}_{hardware}"
    return f"{shape.template or 'Rail_Opti_SingleToR'}_{size}_{hardware}"
