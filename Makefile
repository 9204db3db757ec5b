# Each target creates .venv if necessary. EXTRAS=gpu,tensorrt,train selects other extras.
PYTHON ?= python$(file < .python-version)
TRITON_PYTHON ?= python3.12
EXTRAS ?= all
DATA ?= $(error Set DATA to the directory of weights and images: make $@ DATA=DIRECTORY)
BIN := .venv/bin
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal
INSTALLED := .venv/.installed-$(EXTRAS)

export ORT_DISABLE_TELEMETRY := 1
export YOLO_OFFLINE := 1

.PHONY: demo test test-triton lint docs figures accuracy-check scaling install-check soak gpu-check host-overhead engine-traffic peers peers-serving peers-int8 zoo ablation

demo: $(INSTALLED)
	$(BIN)/trtship demo

# The second session runs the CUDA tests on the test driver. Status 5 means that ARGS selected no test in a session.
test: $(INSTALLED)
	$(PYTEST) $(ARGS) || test $$? = 5 -a -n "$(ARGS)"
	$(PYTEST) --test-driver $(ARGS) || test $$? = 5 -a -n "$(ARGS)"

test-triton: $(INSTALLED) .venv-peers/triton/.installed
	$(BIN)/pytest tests/serving/test_triton.py $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(INSTALLED)
	$(BIN)/python docs/generate_api.py

accuracy-check: $(INSTALLED)
	TRTSHIP_DATA=$(DATA) $(BIN)/pytest tests/accuracy_check.py $(ARGS)

scaling: $(INSTALLED)
	$(BIN)/python -m benchmarks.scaling $(DATA) $(ARGS)

install-check: $(INSTALLED)
	$(BIN)/python -m tests.install_check $(ARGS)

soak: $(INSTALLED)
	$(BIN)/python -m benchmarks.soak $(ARGS)

ablation: $(INSTALLED)
	$(BIN)/python -m benchmarks.ablation $(ARGS)

gpu-check: $(INSTALLED)
	$(BIN)/python -m benchmarks.gpu_check $(ARGS)

host-overhead: $(INSTALLED)
	$(BIN)/python -m benchmarks.host_overhead $(ARGS)

engine-traffic: $(INSTALLED)
	$(BIN)/python -m benchmarks.engine_traffic $(ARGS)

# The peers pin conflicting versions and have other licences, so each group has a separate environment.
peers: $(INSTALLED) .venv-peers/speed/.installed
	$(BIN)/python -m benchmarks.peers.speed .venv-peers/speed/bin/python $(ARGS)

figures: $(INSTALLED) .venv-peers/speed/.installed
	$(BIN)/python -m benchmarks.peers.figures $(DATA) figures
	$(MAKE) peers ARGS="figures/yolov5n.bundle $(DATA)/fire_voc"
	$(MAKE) peers ARGS="figures/resnet50.bundle $(DATA)/fire_voc"

peers-serving: $(INSTALLED) .venv-peers/speed/.installed
	$(BIN)/python -m benchmarks.peers.serving .venv-peers/speed/bin/python $(ARGS)

peers-int8: $(INSTALLED) .venv-peers/int8/.installed
	$(BIN)/python -m benchmarks.peers.int8 .venv-peers/int8/bin/python $(ARGS)

# The YOLO packages run in our process, to write and unpickle their files, so they are added to PYTHONPATH.
zoo: $(INSTALLED) .venv-peers/zoo/.installed
	PYTHONPATH=.venv-peers/zoo $(BIN)/python -m benchmarks.peers.zoo $(ARGS)

.venv-peers/zoo/.installed: benchmarks/peers/zoo/requirements.txt | $(INSTALLED)
	$(BIN)/pip install --quiet --no-deps --upgrade --target $(@D) --requirement $<
	touch $@

.venv-peers/triton/.installed: override PYTHON = $(TRITON_PYTHON)
.venv-peers/%/.installed: benchmarks/peers/%/requirements.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --requirement $<
	touch $@

# A change of EXTRAS recreates the environment, since onnxruntime and onnxruntime-gpu overwrite each other.
$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv $(if $(filter-out $@,$(wildcard .venv/.installed-*)),--clear) .venv
	$(BIN)/pip install --quiet --editable '.[$(EXTRAS),dev]'
	touch $@
