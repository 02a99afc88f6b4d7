"""`simflow simai topo`."""

EXAMPLE = "simflow simai topo -topo Spectrum-X -g 128 -gt A100 -bw 100Gbps -nvbw 2400Gbps"


def main() -> None:
    """Stand in for gen_Topo_Template.py."""
