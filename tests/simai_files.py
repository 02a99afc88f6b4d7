"""SimAI's input files as text, and its result file as fields."""

from pathlib import Path

RESULT = Path("ncclFlowModel_EndToEnd.csv")
MIB, GIB = 1 << 20, 1 << 30


def row(name="row", fwd="NONE 0", ig="NONE 0", wg="NONE 0", ns=(0, 0, 0), update_ns=0):
    """A phase is a token and a size. `ns` is the compute of each."""
    return f"{name} -1 {ns[0]} {fwd} {ns[1]} {ig} {ns[2]} {wg} {update_ns}"


def write_workload(*rows, gpus, tp=1, path="w.txt", **keys):
    header = " ".join(f"{key}: {value}" for key, value in {"all_gpus": gpus, **keys}.items())
    first = f"HYBRID_TRANSFORMER_FWD_IN_BCKWD model_parallel_NPU_group: {tp} {header}"
    Path(path).write_text("\n".join([first, str(len(rows)), *rows]))
    return path


def write_topology(gpus, per_server, nvswitches, switches, links, gpu_type="H100", declared=None):
    """`links` are lines such as `0 16 400Gbps 0.0005ms 0`."""
    nodes = gpus + nvswitches + switches
    header = f"{nodes} {per_server} {nvswitches} {switches} {declared or len(links)} {gpu_type}"
    Path("t.txt").write_text("\n".join([header, " ".join(map(str, range(gpus, nodes))), *links]))
    return "t.txt"


def write_star(gpus, per_server=8, nvlink=2880, nic=400, changed=None, **header):
    """An NVSwitch in each server, and all NICs on one switch. `changed` has other lines for some
    pairs of nodes, or None to take their links out."""
    servers, lines = gpus // per_server, {}
    for gpu in range(gpus):
        nvswitch, switch = gpus + gpu // per_server, gpus + servers
        lines[gpu, nvswitch] = f"{gpu} {nvswitch} {nvlink}Gbps 0.000025ms 0"
        lines[gpu, switch] = f"{gpu} {switch} {nic}Gbps 0.0005ms 0"
    links = [line for line in (lines | (changed or {})).values() if line]
    return write_topology(gpus, per_server, servers, 1, links, **header)


def fields(path=RESULT):
    return [line.split(",") for line in Path(path).read_text().splitlines()]


def refusal(outcome):
    """The one line of an error that left no result behind."""
    assert (outcome.code, outcome.out, RESULT.exists()) == (2, "", False)
    (line,) = outcome.err.splitlines()
    return line


def notes(result):
    return " ".join(result["warnings"])


def finite_json(outcome):
    """Pydantic writes NaN and infinity as null."""
    result = outcome.json
    for op in result["ops"]:
        assert [key for key, value in op.items() if value is None] in (
            [],
            ["expected_error", "expected_error_p90"],
        )
    return result
