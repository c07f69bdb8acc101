PYTHON ?= python3
BIN := .venv/bin
STUBS := trainer_service/messages/generated
# Generated code refuses a protobuf runtime older than its generator, so the generator is the
# oldest supported one and lives in an environment of its own. It needs Python 3.13 or older.
GENERATOR := grpcio-tools==1.68.1
BUF := npx --yes @bufbuild/buf@1.76.0

.PHONY: install run test-fast test test-long test-windows test-slurm gpu-check chaos soak bench bench-games bench-self-play lint format proto check-proto

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

run: install
	$(BIN)/corral train --env builtin:ball --auto --run-id ball --force

test-fast: install
	$(BIN)/pytest --numprocesses 2 -m 'not slow and not long'

test: MARKERS = not (long or many_commands)
test-long: MARKERS = long or many_commands
# In the order of their names, the slowest files start first.
test test-long: install
	$(BIN)/python -m compileall -q corral trainer_service workers  # Hundreds of processes import these.
	$(BIN)/pytest --numprocesses 3 --dist loadscope --no-loadscope-reorder -m '$(MARKERS)'

# Under Wine. Its services would keep a pipe open, so the output goes to a file.
test-windows:
	mkdir -p results
	tests/wine.sh -m pytest --numprocesses 2 --dist loadscope --no-loadscope-reorder -m 'not long' \
		>results/windows.log 2>&1; status=$$?; cat results/windows.log; exit $$status

# This installs nothing, so that it runs in the environment that has the GPU's torch.
DEVICE ?= cuda
gpu-check:
	$(if $(VIRTUAL_ENV),$(PYTHON),$(or $(wildcard $(BIN)/python),$(PYTHON))) benchmarks/gpu.py --device $(DEVICE)

chaos soak: install
	$(BIN)/pytest --capture no --timeout 1800 tests/endurance/$@.py

test-slurm: install
	$(BIN)/pytest tests/slurm.py

PEER_sb3 := stable-baselines3
PEER_rllib := 'ray[rllib]'
# Sample Factory's own requirements do not resolve, so it is installed without them.
PEER_sample_factory := 'numpy<2' gymnasium 'opencv-python-headless<4.11' colorlog filelock psutil \
	signal-slot-mp tensorboardX threadpoolctl

.venv-peers/%/installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet $$(grep ^torch== constraints.txt) $(PEER_$*)
	$(if $(filter sample_factory,$*),$(@D)/bin/python -m pip install --quiet --no-deps sample-factory==2.1.1)
	touch $@

# To race ML-Agents too: make bench MLAGENTS_LEARN=path/to/mlagents-learn
bench: install $(foreach peer,sb3 sample_factory rllib,.venv-peers/$(peer)/installed)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[bench]'
	$(BIN)/python -m benchmarks.compare $(if $(MLAGENTS_LEARN),--mlagents-learn '$(MLAGENTS_LEARN)')

bench-games: install
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[bench-games]'
	$(BIN)/python -m benchmarks.games --held-out

bench-self-play: install
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[bench-self-play]'
	$(BIN)/python -m benchmarks.self_play

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	$(BIN)/mkdocs build

format: install
	$(BIN)/ruff check --fix-only --quiet
	$(BIN)/ruff format

.venv-proto/installed: Makefile
	$(PYTHON) -m venv .venv-proto
	.venv-proto/bin/python -m pip install --quiet $(GENERATOR)
	touch $@

# protoc would write a package named corral.v1, so its output is moved and its imports rewritten.
proto: .venv-proto/installed
	out=$$(mktemp -d) && trap 'rm -r "$$out"' EXIT && \
	.venv-proto/bin/python -m grpc_tools.protoc -Iproto --python_out="$$out" --pyi_out="$$out" \
		$$(find proto -name '*.proto') && \
	.venv-proto/bin/python -m grpc_tools.protoc -Iproto --grpc_python_out="$$out" proto/corral/v1/*.proto && \
	perl -pi -e 's/^from corral.v1 import/from . import/' "$$out"/corral/v1/*_grpc.py && \
	rm -f $(STUBS)/*_pb2* && find "$$out" -type f -exec mv {} $(STUBS) \;

check-proto: proto
	$(BUF) lint proto
	@git diff --exit-code --stat -- $(STUBS) && test -z "$$(git ls-files --others --exclude-standard $(STUBS))" \
		|| { echo "The generated stubs were stale. Commit what 'make proto' wrote."; exit 1; }
