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
SHELL_SCRIPTS := $(wildcard scripts/* .ci/run fuzz/run crates/data/engine/src/cross/*.sh crates/base/jail/tests/support/sandbox-exec)

.PHONY: run build install test test-slow check lint conformance accuracy test-neon test-clients test-retrieval check-upgrade dist soak setup-test

.NOTPARALLEL:

run:
	@scripts/setup run '$(PORT)'
	cargo build --release --locked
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

test-slow: build setup-test $(VENV)/installed
	$(NEARMETAL) internal engine --conformance
	$(VENV)/bin/pytest tests -m slow

check: lint
	cargo build --release --locked
	engine=$$($(NEARMETAL) internal engine) && source=$$($(NEARMETAL) internal engine --source) && \
	  NEARMETAL_TEST_ENGINE="$$engine" NEARMETAL_TEST_SOURCE="$$source" cargo test --release --locked

lint: setup-test $(VENV)/installed $(DASHBOARD)/node_modules/installed
	cargo fmt --all --check
	cargo clippy --release --locked --all-targets -- -D warnings
	scripts/lint-mac
	cd fuzz && cargo fmt --check && cargo clippy --locked --all-targets -- -D warnings
	$(VENV)/bin/ruff check tests .ci
	$(VENV)/bin/ruff format --check tests .ci
	$(VENV)/bin/pytest --quiet tests/test_layout.py
	cd $(DASHBOARD) && npm run --silent lint
	shellcheck $(SHELL_SCRIPTS)

conformance: build
	scripts/conformance $(NEARMETAL)

accuracy: build
	scripts/accuracy $(NEARMETAL) $(MODELS)

test-neon:
	scripts/test-neon

test-clients: build $(CLIENTS)/venv/installed $(CLIENTS)/node_modules/installed
	cd tests && ../$(CLIENTS)/venv/bin/python -m real_clients

test-retrieval: build $(VENV)/installed
	scripts/check-retrieval

check-upgrade:
	scripts/check-upgrade '$(RELEASE)'

dist: build
	scripts/dist $(NEARMETAL) target/dist

soak: build $(VENV)/installed
	cd tests && ../$(VENV)/bin/python -m soak --minutes '$(MINUTES)' --seed '$(SEED)'

setup-test:
	@scripts/setup test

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
