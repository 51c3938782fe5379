PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
PIP_INSTALL := .venv/bin/python -m pip install --quiet --disable-pip-version-check
UV_INSTALL := .venv/bin/python -m tests.helpers.uv_install --quiet
TOGETHER := -n 2 --dist loadfile --no-loadscope-reorder

# uv compiles no module as it installs, and the tests start hundreds of Pythons. So each module is compiled once,
# when it is first used.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test thorough quick tritons cuda-torches lint kernels constraints

# From the Hub to an answer, in build/demo.
demo: .venv/installed
	rm -rf build/demo && mkdir -p build/demo
	"$(BIN)/qtool" download HuggingFaceTB/SmolLM2-135M-Instruct
	cd build/demo && "$(BIN)/qtool" export --quant '<"linear:int4-gptq":<"groupsize":32>>'
	cd build/demo && "$(BIN)/qtool" generate ./*.so --chat --prompt "What is the capital of France?"

test: lint kernels
	.venv/bin/pytest $(TOGETHER) -m "not thorough"

thorough: kernels cuda-torches
	.venv/bin/pytest $(TOGETHER) -m thorough
	QTOOL_FUZZ=30 .venv/bin/pytest -q -n 2 tests/integration/test_fuzz.py

# The fast tests, which need no artifact and no real model.
quick: kernels
	.venv/bin/pytest $(TOGETHER) -q -m "not slow and not thorough and not gpu_offline"

# Triton's interpreter changes between releases, so the oldest and the newest that qtool allows run the kernels.
tritons: triton-oldest triton-newest
triton-oldest: TRITON := triton==3.6.*
triton-newest: TRITON := triton<4
triton-%: .venv/installed-dev
	$(UV_INSTALL) --no-deps --upgrade --target build/$@ '$(TRITON)'
	OMP_NUM_THREADS=1 PYTHONPATH=build/$@ .venv/bin/pytest -q -m "not slow and not thorough" tests/kernels/gpu/test_triton*.py \
		-k "every_scheme or pointwise or attention or padding or rounded_as or routing or sorted or repeated_key or a_convolution"

# Real CUDA builds of torch, which the thorough tests run on a pretend GPU. Each takes about 5 GB. Their other
# packages are pinned as those of .venv are.
cuda-torches: build/cuda-torch-oldest/installed build/cuda-torch-newest/installed
build/cuda-torch-oldest/installed: TORCH := torch==2.11.*
build/cuda-torch-newest/installed: TORCH := torch<3
build/cuda-torch-%/installed: | .venv/installed-dev
	.venv/bin/python -m venv --clear --without-pip $(@D)
	grep -vE '^(torch|triton|nvidia-|cuda-|setuptools)' constraints.txt >$(@D)/constraints.txt
	$(UV_INSTALL) --no-cache --python $(@D)/bin/python --constraint $(@D)/constraints.txt \
		--requirement pyproject.toml --extra transformers '$(TORCH)'
	touch $@

lint: .venv/installed-dev
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy
	.venv/bin/lint-imports

# Otherwise each of pytest's workers would compile the CPU kernels for itself.
kernels: .venv/installed-dev
	.venv/bin/python -c 'from qtool.kernels.cpu import build; build.built()'

# Pins what .venv holds now. Upgrade packages there and run the tests first.
constraints:
	sed -i '/writes the rest/q' constraints.txt
	.venv/bin/python -m pip freeze --all --exclude-editable --exclude pip \
		| sed -E 's/\+cpu$$//; /^(nvidia|cuda)-/d' >>constraints.txt

.venv/pyvenv.cfg:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | .venv/pyvenv.cfg
	$(PIP_INSTALL) --constraint constraints.txt --editable .
	touch $@

.venv/installed-dev: pyproject.toml constraints.txt | .venv/pyvenv.cfg
	$(PIP_INSTALL) --constraint constraints.txt uv
	$(UV_INSTALL) --constraint constraints.txt --editable '.[dev]'
	touch $@ .venv/installed
