# `make demo` and `make test` each set up what they need in .venv.
PYTHON ?= python3
VENV := .venv
BIN := $(CURDIR)/$(VENV)/bin
SIMFLOW := "$(BIN)/simflow"
TOPOLOGY := Rail_Opti_SingleToR_2048g_8gps_400Gbps_H100
PACKET_TESTS := bytes_are_conserved_and_no_link_is_overdriven what_is_lost_is_sent_again \
	too_little_headroom_drops_and_says_how_much_is_needed

.PHONY: accuracy demo test test-kernels lint benchmark clean

demo: $(VENV)/installed
	@mkdir -p out
	cd out && $(SIMFLOW) topo --gpus 2048 --gpu-type H100
	cd out && $(SIMFLOW) workload --dp 2048 allreduce
	cd out && $(SIMFLOW) run allreduce_dp_tp1_dp2048.txt --topo $(TOPOLOGY)
	$(SIMFLOW) bench allreduce --gpus 64 --gpu-type H100 -b 8 -e 16G -f 2
	$(SIMFLOW) compare measurements/h100_4x8_allreduce.csv

test: lint
	"$(BIN)/pytest" -n 2
	@$(MAKE) --no-print-directory test-kernels

# As plain Python, where coverage can see the kernels and an index out of range is an error.
# Packets are slow that way, so only their smallest tests run.
test-kernels: $(VENV)/installed-dev
	NUMBA_DISABLE_JIT=1 "$(BIN)/pytest" -n 2 -W ignore::RuntimeWarning --cov=simflow_native \
		--cov-report=term-missing --cov-fail-under=90 tests/native tests/routing tests/engine \
		-k 'not (packets and (test_simulate or test_dragonfly))' \
		tests/collectives/test_ring.py tests/simai/test_simulator.py::test_a_ring_by_hand \
		$(addprefix tests/packets/test_bare_flows.py::test_,$(PACKET_TESTS))

lint: $(VENV)/installed-dev
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
	"$(BIN)/lint-imports"

accuracy: $(VENV)/installed
	"$(BIN)/python" benchmarks/accuracy.py

benchmark: $(VENV)/installed
	missed=0; for name in speed scale against_simgrid flows packets sweeps task_graph growth; do \
		"$(BIN)/python" benchmarks/$$name.py || missed=1; done; exit $$missed

clean:
	rm -rf $(VENV) out

$(VENV)/pyvenv.cfg:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("simflow needs Python 3.11 or later. Name one: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV) || { rm -rf $(VENV); exit 1; }

$(VENV)/installed: pyproject.toml | $(VENV)/pyvenv.cfg
	"$(BIN)/python" -m pip install --quiet --editable .
	@touch $@

$(VENV)/installed-dev: pyproject.toml | $(VENV)/pyvenv.cfg
	"$(BIN)/python" -m pip install --quiet --editable '.[dev]'
	@touch $@ $(VENV)/installed
