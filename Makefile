# Empty stands for the default model, which depends on the host.
MODEL ?=
PORT ?= 8080
MINUTES ?= 20
SEED ?= 1
MODELS ?= $(foreach size,135M 360M 1.7B,HuggingFaceTB/SmolLM2-$(size)-Instruct)
# The last release.
RELEASE ?= ab0bc84
PREFIX ?= $(HOME)/.local

# With the default shell, Apple's make looks for a program before it has set this.
SHELL := bash
export PATH := $(CURDIR)/target/tools:$(HOME)/.cargo/bin:/opt/homebrew/opt/rustup/bin:$(PATH)

NEARMETAL := target/release/nearmetal
VENV := target/venv
CLIENTS := target/clients
DASHBOARD := crates/serve/monitor/dashboard
KERNELS := crates/compute/cuda/kernels
CUDA_SOURCES := $(wildcard $(KERNELS)/*.cu* $(KERNELS)/*/*.cuh tests/cuda/*)
CUDA_FLAGS := -std=c++20 -Itests/cuda -I$(KERNELS) -Wall -Wextra -Wno-parentheses -Werror
# Drivers that run our CUDA kernels on the CPU.
EMULATED := $(if $(filter Linux,$(shell uname)),$(foreach card,hopper ampere,$(CURDIR)/target/emulated/$(card)/libcuda.so.1))
SHELL_SCRIPTS := $(wildcard scripts/* .ci/run fuzz/run tests/hosts/arm64-init tests/hosts/node/start crates/data/engine/src/toolchain/*.sh crates/base/jail/tests/support/sandbox-exec)

.PHONY: run build install test test-slow check lint docs conformance accuracy test-neon test-clients test-hosts test-cluster test-arm64 test-retrieval check-upgrade dist image soak setup-test

.NOTPARALLEL:

run:
	@scripts/setup run '$(PORT)'
	cargo build --release --locked --bin nearmetal
	@model=$(if $(MODEL),'$(MODEL)',$$($(NEARMETAL) internal default-model)) && \
	  exec $(NEARMETAL) serve "$$model" --listen '127.0.0.1:$(PORT)'

build:
	@scripts/setup build
	cargo build --release --locked

install: build
	mkdir -p '$(PREFIX)/bin'
	install $(NEARMETAL) '$(PREFIX)/bin/nearmetal'
	@command -v nearmetal >/dev/null || echo 'Add $(PREFIX)/bin to your PATH.' >&2

test: check
	$(NEARMETAL) internal engine --conformance
	$(NEARMETAL) internal image --arch arm64
	$(VENV)/bin/pytest tests --ignore tests/test_layout.py -m 'not slow'

test-slow: setup-test build $(VENV)/installed $(EMULATED)
	$(NEARMETAL) internal engine --conformance
	$(VENV)/bin/pytest tests -m slow

check: lint $(EMULATED)
	cargo build --release --locked
	engine=$$($(NEARMETAL) internal engine) && source=$$($(NEARMETAL) internal engine --source) && \
	  NEARMETAL_TEST_ENGINE="$$engine" NEARMETAL_TEST_SOURCE="$$source" \
	  NEARMETAL_TEST_CUDA="$(subst .1 /,.1:/,$(EMULATED))" cargo test --release --locked

lint: setup-test $(VENV)/installed $(DASHBOARD)/node_modules/installed
	cargo fmt --all --check
	cargo clippy --release --locked --all-targets -- -D warnings
	scripts/lint-mac
	cd fuzz && cargo fmt --check && cargo clippy --locked --all-targets -- -D warnings
	$(VENV)/bin/ruff check tests .ci
	$(VENV)/bin/ruff format --check tests .ci
	$(VENV)/bin/pytest --quiet tests/test_layout.py
	$(VENV)/bin/clang-format --dry-run --Werror $(CUDA_SOURCES)
	$(if $(EMULATED),for hopper in 0 1; do $(VENV)/bin/clang-tidy --quiet tests/cuda/*.cpp -- $(CUDA_FLAGS) -DHOPPER=$$hopper || exit; done)
	cd $(DASHBOARD) && npm run --silent lint
	shellcheck $(SHELL_SCRIPTS)

docs: build $(VENV)/installed
	NEARMETAL_WRITE_DOCS=1 $(VENV)/bin/pytest --quiet tests/manual/test_generated.py

conformance: build
	scripts/conformance $(NEARMETAL)

accuracy: build
	scripts/accuracy $(NEARMETAL) $(MODELS)

test-neon:
	scripts/test-neon

test-clients: build $(CLIENTS)/venv/installed $(CLIENTS)/node_modules/installed
	cd tests && ../$(CLIENTS)/venv/bin/python -m real_clients

test-hosts:
	@scripts/setup hosts
	$(MAKE) $(VENV)/installed
	cargo build --release --locked
	scripts/dist $(NEARMETAL) target/hosts/packages x86-64
	$(VENV)/bin/pytest --exitfirst --verbose tests/hosts/test_kvm.py

test-cluster: image
	@scripts/setup hosts cluster
	$(MAKE) $(VENV)/installed
	$(VENV)/bin/pytest --exitfirst --verbose tests/hosts/test_cluster.py

test-arm64: dist
	@scripts/setup hosts arm64
	$(MAKE) $(VENV)/installed
	$(VENV)/bin/pytest --verbose tests/hosts/test_arm64.py

test-retrieval: build $(VENV)/installed
	scripts/check-retrieval

check-upgrade:
	scripts/check-upgrade '$(RELEASE)'

dist:
	@scripts/setup dist
	cargo build --release --locked
	scripts/dist $(NEARMETAL) target/dist x86-64
	scripts/dist $(NEARMETAL) target/dist arm64

image:
	@scripts/setup image
	cargo build --release --locked
	packages=$$(scripts/dist $(NEARMETAL) target/image/packages x86-64) && \
	  scripts/image "$$(grep '\.deb$$' <<<"$$packages")" target/image

soak: build $(VENV)/installed
	cd tests && ../$(VENV)/bin/python -m soak --minutes '$(MINUTES)' --seed '$(SEED)'

setup-test:
	@scripts/setup test

$(CURDIR)/target/emulated/%/libcuda.so.1: $(CUDA_SOURCES)
	mkdir -p $(@D)
	c++ $(CUDA_FLAGS) -DHOPPER=$(if $(filter hopper,$*),1,0) -O2 -march=native -shared -fPIC -fvisibility=hidden \
	  -fno-gnu-unique -fno-strict-aliasing -ffp-contract=off -fno-math-errno \
	  -fsanitize=alignment -fsanitize-undefined-trap-on-error tests/cuda/*.cpp -o $@

$(VENV)/installed: tests/requirements.txt
	python3 -m venv --clear $(VENV)
	$(VENV)/bin/pip install --quiet --requirement $<
	touch $@

$(DASHBOARD)/node_modules/installed: $(DASHBOARD)/package-lock.json
	cd $(DASHBOARD) && npm ci --ignore-scripts --no-audit --no-fund
	touch $@

$(CLIENTS)/venv/installed: tests/real_clients/requirements.txt | setup-test
	python3 -m venv --clear $(@D)
	$(@D)/bin/pip install --quiet --requirement $<
	touch $@

$(CLIENTS)/node_modules/installed: $(addprefix tests/real_clients/,package.json package-lock.json) | setup-test
	mkdir -p $(CLIENTS)
	cp $^ $(CLIENTS)
	cd $(CLIENTS) && npm ci --ignore-scripts --no-audit --no-fund
	touch $@
