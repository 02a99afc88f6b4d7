"""Each test here re-creates a public report on SimAI, cited by its number in aliyun/SimAI.

Expected times come from arithmetic. A *floor* is the time at line rate with no latency, and a sound
result lies between it and 1.5 times the ideal of its algorithm.
"""

import pytest

SIMULATOR = "AS_SEND_LAT=3 simai simulator -t 1 -w w.txt -n t.txt -c SimAI.conf"


@pytest.fixture(params=[SIMULATOR, "run w.txt --topo t.txt"], ids=["simulator", "run"])
def simulate(request, cli):
    """Runs w.txt on t.txt, under each profile."""
    return lambda flags="--json", variables="": cli(f"{variables} {request.param} {flags}")
