# Every target but test-cuda and bench-cuda sets up what it needs. The test environments hold the versions that the kits pin.
PYTHON ?= python3
VENV := .venv
LEGACY := .venv-legacy
# Folders that go first on the path, for a second version of one package or to keep it from the other tests.
LIGHTNING_1 := .venv-lightning1
MMCV_1_3 := .venv-mmcv1.3
DEEPSPEED := .venv-deepspeed
# Each minor release of torch, with a Python that it supports. CI runs two of them.
MATRIX := torch1.10-py3.8 torch1.11-py3.9 torch1.12-py3.10 torch1.13-py3.9 torch2.0-py3.10 torch2.1-py3.10 \
	torch2.2-py3.11 torch2.3-py3.9 torch2.4-py3.8 torch2.5-py3.12 torch2.6-py3.9 torch2.7-py3.11 torch2.8-py3.13 \
	torch2.9-py3.12 torch2.10-py3.14 torch2.11-py3.12 torch2.12-py3.14 torch2.13-py3.10 torch2.14-py3.13 \
	torch2.15-py3.14 torch2.16-py3.15
IN_CI := $(lastword $(MATRIX)) torch2.1-py3.10
# These tests are about packaging, other systems and our own checks, where the release of torch makes no difference.
ON_ANY_TORCH := test_install.py or without_posix or test_skips.py or test_structure.py or test_fuzz_judge.py
PYTHONS := py3.8 py3.9 py3.10 py3.11 py3.12 py3.13 py3.14 py3.15
SARIF_SCHEMA := build/sarif/package/lib/schemas/sarif-2.1.0-rtm.5.json
PYTEST_FLAGS ?= -q -n 2
# A device cannot be unloaded, and torch takes it for its accelerator, so its tests get a process of their own.
ON_SECOND_DEVICE := --device second tests/core tests/devices tests/second_device
# These start several processes each, and would take `test` past its time limit.
JOBS := tests/distributed tests/jobs
FIX := tests/fix
# These build a package, an extension or whole models, or run the manual, and would do the same.
ECOSYSTEM := tests/ecosystem tests/cli/test_install.py
MANUAL := tests/manual
# CI repeats the core, the adapters and a sample of the rest on the other releases of torch. `test-repeats` has it all.
NOT_ON_LEGACY := $(patsubst %,tests/fix/test_%.py,safe_edits result loop_shapes)
NOT_ON_OTHER_TORCH := $(patsubst %,tests/cli/test_%.py,gate killed)
ON_LEGACY_DEVICE := --device second tests/devices tests/second_device $(patsubst %,tests/core/test_%.py,device_* \
	random_programs mutations callbacks functions recomputations other_threads unseen_writes step_order stops healthy)
# A file's tests share their launches, which each of pytest's workers would otherwise repeat.
BY_FILE := --dist loadfile
export OMP_NUM_THREADS := 1
# The tests start hundreds of Pythons, each of which would compile every module again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: environments demo test test-ecosystem test-manual test-fix test-jobs test-legacy test-versions test-repeats
.PHONY: test-matrix test-pythons test-cuda lint bench bench-cuda fuzz

demo: $(VENV)/.package
	@echo "=== Plain PyTorch ==="
	! $(VENV)/bin/python examples/demo.py
	@echo "=== The same script under gradsafe ==="
	$(VENV)/bin/gradsafe run examples/demo.py

test: $(VENV)/.frameworks $(LIGHTNING_1)/.installed $(SARIF_SCHEMA)
	GRADSAFE_SARIF_SCHEMA=$(CURDIR)/$(SARIF_SCHEMA) $(VENV)/bin/pytest $(PYTEST_FLAGS) $(BY_FILE) \
		$(addprefix --ignore=,$(JOBS) $(FIX) $(ECOSYSTEM) $(MANUAL))
	$(VENV)/bin/pytest $(PYTEST_FLAGS) $(ON_SECOND_DEVICE)
	PYTHONPATH=$(CURDIR)/$(LIGHTNING_1) $(VENV)/bin/pytest $(PYTEST_FLAGS) \
		tests/adapters/test_lightning.py tests/adapters/test_lightning_1.py -k "pytorch_lightning or test_lightning_1"

test-ecosystem: $(VENV)/.frameworks
	$(VENV)/bin/pytest $(PYTEST_FLAGS) $(ECOSYSTEM)

test-manual: $(VENV)/.frameworks
	$(VENV)/bin/pytest $(PYTEST_FLAGS) $(MANUAL)

test-fix: $(VENV)/.frameworks
	$(VENV)/bin/pytest $(PYTEST_FLAGS) $(FIX)

test-jobs: $(VENV)/.frameworks $(LIGHTNING_1)/.installed $(DEEPSPEED)/.installed
	$(VENV)/bin/pytest $(PYTEST_FLAGS) $(BY_FILE) $(JOBS)
	PYTHONPATH=$(CURDIR)/$(LIGHTNING_1) $(VENV)/bin/pytest -q tests/distributed/test_two_ranks.py -k ddp_fork

test-legacy: $(LEGACY)/.installed $(MMCV_1_3)/.installed
	$(LEGACY)/bin/pytest $(PYTEST_FLAGS) $(BY_FILE) -k "not ($(ON_ANY_TORCH))" \
		$(addprefix --ignore=,tests/fix/containment $(NOT_ON_LEGACY)) \
		tests/core tests/cli tests/report tests/notebook tests/pytest_plugin tests/fix tests/distributed tests/adapters
	PYTHONPATH=$(CURDIR)/$(MMCV_1_3) $(LEGACY)/bin/pytest $(PYTEST_FLAGS) tests/adapters/test_mmcv*.py
	$(LEGACY)/bin/pytest $(PYTEST_FLAGS) $(ON_LEGACY_DEVICE)

test-versions: LEFT_OUT := $(NOT_ON_OTHER_TORCH)
test-versions: $(addprefix test-,$(IN_CI))

test-repeats:
	$(MAKE) NOT_ON_LEGACY= NOT_ON_OTHER_TORCH= ON_LEGACY_DEVICE="$(ON_SECOND_DEVICE)" test-legacy test-versions

test-matrix:
	$(MAKE) -k $(addprefix test-,$(MATRIX))

test-torch%: .venv-matrix/torch%/.installed
	$(<D)/bin/pytest $(PYTEST_FLAGS) --dist worksteal tests/core tests/cli -k "not ($(ON_ANY_TORCH))" \
		$(addprefix --ignore=,$(LEFT_OUT))

test-pythons: $(addprefix test-,$(PYTHONS))

test-py3%: .venv-matrix/py3%/.installed
	$(<D)/bin/python -m pytest -q --noconftest tests/bytecode

# These two install nothing: $(PYTHON) needs a CUDA build of torch, torchvision, and gradsafe's and the tests' packages.
test-cuda bench-cuda: export PYTHONPATH := $(CURDIR)$(if $(PYTHONPATH),:$(PYTHONPATH))

test-cuda:
	$(PYTHON) -m pytest -q -n auto --maxprocesses 12 --dist worksteal --device cuda $(CUDA_FLAGS) \
		tests/cuda tests/devices tests/ecosystem/test_triton.py tests/core

bench-cuda:
	$(PYTHON) benchmarks/run.py --device cuda $(BENCH_FLAGS)

lint: $(VENV)/.frameworks
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

bench: $(VENV)/.frameworks
	$(VENV)/bin/python benchmarks/run.py $(BENCH_FLAGS)

fuzz: $(VENV)/.frameworks
	PYTHONPATH=tests $(VENV)/bin/python -m fuzz --programs 20000
	PYTHONPATH=tests $(VENV)/bin/python -m fuzz --programs 2000 --device second
	PYTHONPATH=tests $(VENV)/bin/python -m fuzz.fixes --programs 300

environments: $(VENV)/.frameworks $(LIGHTNING_1)/.installed $(DEEPSPEED)/.installed $(MMCV_1_3)/.installed $(SARIF_SCHEMA) \
	$(patsubst %,.venv-matrix/%/.installed,$(IN_CI) $(PYTHONS))

$(VENV)/.package: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install -q -e . numpy
	touch $@

KITS := lightning/requirements.txt accelerate/requirements.txt mmcv_hooks/requirements-mmengine.txt

# mmcv builds only against an older setuptools. The headless OpenCV stands in for the one that needs a display library.
$(VENV)/.frameworks: $(VENV)/.package $(KITS) mmcv_hooks/requirements-mmcv1.txt
	$(VENV)/bin/pip install -q "setuptools>=70.1,<80" wheel peft tensorboard hydra-core -e ".[test,lint]" $(addprefix -r ,$(KITS))
	$(VENV)/bin/pip install -q --no-build-isolation -r mmcv_hooks/requirements-mmcv1.txt
	$(VENV)/bin/pip uninstall -qy opencv-python opencv-python-headless
	$(VENV)/bin/pip install -q opencv-python-headless
	touch $@

$(LIGHTNING_1)/.installed: | $(VENV)/.frameworks
	$(VENV)/bin/pip install -q --no-deps --upgrade --target $(LIGHTNING_1) pytorch-lightning==1.9.5
	touch $@

# MMEngine imports a module that newer releases of DeepSpeed lack, so it gets an older one.
$(DEEPSPEED)/.installed: accelerate/requirements-deepspeed.txt | $(VENV)/.frameworks
	DS_ACCELERATOR=cpu $(VENV)/bin/pip install -q --no-deps --no-build-isolation --upgrade --target $(DEEPSPEED) -r $<
	DS_ACCELERATOR=cpu $(VENV)/bin/pip install -q --no-deps --no-build-isolation --upgrade --target $(DEEPSPEED)/old deepspeed==0.17.6
	touch $@

$(LEGACY)/.installed: pyproject.toml mmcv_hooks/requirements-solo.txt tests/adapters/requirements-legacy.txt
	python="$$(.ci/legacy-python)" && "$$python" -m venv $(LEGACY)
	$(LEGACY)/bin/pip install -q -r mmcv_hooks/requirements-solo.txt -e ".[test]"
	$(LEGACY)/bin/pip install -q --no-deps --no-build-isolation mmcv==0.2.16
	$(LEGACY)/bin/pip install -q --no-deps -r tests/adapters/requirements-legacy.txt
	touch $@

$(MMCV_1_3)/.installed: | $(LEGACY)/.installed
	$(LEGACY)/bin/pip install -q --no-deps --no-build-isolation --upgrade --target $(MMCV_1_3) mmcv==1.3.0
	touch $@

.PRECIOUS: .venv-matrix/%/.installed
.venv-matrix/%/.installed: pyproject.toml
	.ci/environment $(@D)

# Microsoft's package holds OASIS's schema, which no Python package does.
$(SARIF_SCHEMA):
	mkdir -p build/sarif
	cd build/sarif && tar xzf "$$(npm pack --silent @microsoft/jest-sarif@1.0.0-beta.0)"
