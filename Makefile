PYTHON ?= python3
# The newest JAX needs Python 3.12. Where pyenv has that, it only has to be named.
PYTHON_312 ?= PYENV_VERSION=3.12 python3.12
PIP = -m pip install --quiet --disable-pip-version-check
TORCH ?= torch==2.13.0
CODE = budget tpu tests examples benchmarks setup.py
# The tests that matter most on the TensorFlow of TPU VMs.
CORE_TESTS = tests/contract tests/tpu/test_cloud.py tests/tpu/backends/tensorflow/test_tpu_program.py

.PHONY: demo test test-slow test-systems test-jax test-jax-newest test-torch test-accelerator test-tf220 test-tf220-core test-trackers lint wheel-check bench bench-torch bench-learning finetune

demo: .venv/.base
	.venv/bin/python -m tpu.train --flagfile=configs/digits.cfg

test: .venv/.dev
	.venv/bin/python -m pytest -n 2 --dist worksteal

test-slow: .venv/.dev .venv-jax/.dev
	.venv/bin/python -m pytest -n 2 --dist worksteal -m slow
	KERAS_BACKEND=jax .venv-jax/bin/python -m pytest -n 2 --dist worksteal -m slow tests/on_jax

# As root, in a network of its own. Slurm's look-ups fail unless a second address is set.
test-systems: .venv/.dev
	unshare --net sh -c 'ip link set lo up && ip address add 127.0.0.2/8 dev lo && \
	  exec .venv/bin/python -m pytest $(or $(TESTS),tests/systems)'

# First with no TensorFlow installed, and then what needs both.
test-jax: .venv-jax/.dev .venv/.dev
	KERAS_BACKEND=jax .venv-jax/bin/python -m pytest -n 2 --dist worksteal tests/on_jax tests/contract
	KERAS_BACKEND=jax .venv/bin/python -m pytest -n 2 tests/on_jax/test_with_tensorflow.py

test-jax-newest: .venv-jax-newest/.dev
	KERAS_BACKEND=jax .venv-jax-newest/bin/python -m pytest -n 2 --dist worksteal $(or $(TESTS),tests/on_jax tests/contract)

test-torch: .venv-torch/.dev
	.venv-torch/bin/python -m pytest -n 2 --dist worksteal $(or $(TESTS),tests/on_torch)

# With the machine's own Python, which has JAX or PyTorch. It installs nothing.
test-accelerator:
	$(PYTHON) -m benchmarks.accelerator $(ARGS)

test-tf220: .venv-tf220/.dev
	.venv-tf220/bin/python -m pytest -n 2 --dist worksteal $(TESTS)

test-tf220-core:
	$(MAKE) test-tf220 TESTS="$(CORE_TESTS)"

test-trackers: .venv-trackers/.dev
	.venv-trackers/bin/python -m pytest tests/tpu/keras/test_trackers.py

lint: .venv/.dev
	.venv/bin/ruff check $(CODE)
	.venv/bin/ruff format --check $(CODE)
	.venv/bin/mypy
	.venv/bin/lint-imports

wheel-check:
	PYTHON=$(PYTHON) .ci/wheel-check

bench: .venv-bench/.bench
	.venv-bench/bin/python -m benchmarks.speed $(ARGS)

bench-torch: .venv-torch/.dev
	for part in speed on_time kills; do .venv-torch/bin/python -m benchmarks.own_loop.$$part || exit; done

# It needs Fashion-MNIST: Debian's dataset-fashion-mnist, or ARGS=--data=FOLDER.
bench-learning: .venv/.dev .venv-torch/.dev
	.venv/bin/python -m benchmarks.learning $(ARGS)

finetune: .venv-finetune/.hub
	.venv-finetune/bin/python examples/finetune.py --flagfile=configs/finetune.cfg $(ARGS)

.venv/.base: setup.py
	$(PYTHON) -m venv .venv
	.venv/bin/python $(PIP) -e .
	touch $@

.venv/.dev: .venv/.base
	.venv/bin/python $(PIP) -e '.[test,lint]'
	touch $@

# As on a TPU VM: with the cloud extra, and no JAX.
.venv-tf220/.dev: setup.py
	$(PYTHON) -m venv .venv-tf220
	.venv-tf220/bin/python $(PIP) -e '.[cloud]' 'tensorflow==2.20.*' pyte pytest pytest-xdist
	touch $@

# TensorFlow is a dependency, so it is installed and taken out again.
.venv-jax/.dev .venv-jax-newest/.dev: setup.py
	$(if $(findstring newest,$@),$(PYTHON_312),$(PYTHON)) -m venv $(@D)
	$(@D)/bin/python $(PIP) -e '.[jax]' flax grain optax pandas pytest pytest-xdist
	$(@D)/bin/python -m pip uninstall --quiet --yes tensorflow
	touch $@

# The light distribution, with no Keras and no TensorFlow.
.venv-torch/.dev: packaging/core/pyproject.toml
	$(PYTHON) -m venv .venv-torch
	.venv-torch/bin/python $(PIP) -e 'packaging/core[torch]' '$(TORCH)' lightning 'transformers[torch]' torchdata optuna pytest pytest-xdist
	touch $@

.venv-trackers/.dev: setup.py
	$(PYTHON) -m venv .venv-trackers
	.venv-trackers/bin/python $(PIP) -e . mlflow-skinny orbax-checkpoint pandas pytest
	touch $@

# Orbit ships inside tf-models-official, whose other dependencies it does not need.
.venv-bench/.bench: setup.py
	$(PYTHON) -m venv .venv-bench
	.venv-bench/bin/python $(PIP) -e '.[jax]' tf-keras
	.venv-bench/bin/python $(PIP) --no-deps tf-models-official==2.20.0
	touch $@

# keras-hub 0.32 does not import with Keras 3.16. The model is fetched here, outside the budget.
.venv-finetune/.hub: setup.py
	$(PYTHON) -m venv .venv-finetune
	.venv-finetune/bin/python $(PIP) -e . 'keras==3.15.*' 'keras-hub==0.32.*' 'tokenizers<1' safetensors huggingface_hub
	.venv-finetune/bin/hf download --quiet distilbert/distilbert-base-uncased --include '*.json' --include '*.txt' --include model.safetensors
	touch $@
