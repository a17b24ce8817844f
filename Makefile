PYTHON ?= python3
BIN := .venv/bin
VERSION := $(shell sed -n 's/^version = "\(.*\)"/\1/p' pyproject.toml)

DDPJOB_OPERATOR_BASE ?= python:3.11-slim
DDPJOB_TRAINER_BASE ?= python:3.11-slim
NETWORK := $(if $(DDPJOB_BUILD_NETWORK),--network $(DDPJOB_BUILD_NETWORK))
BUILD := docker build --force-rm $(NETWORK) \
	--build-arg OPERATOR_BASE=$(DDPJOB_OPERATOR_BASE) --build-arg TRAINER_BASE=$(DDPJOB_TRAINER_BASE)

# Tests start hundreds of interpreters, and each would compile our sources again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test test-quick test-oldest soak lint format generate docs images dist released-operator cluster bucket test-cluster test-schedulers cluster-down bench

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	[ -x $(BIN)/python ] || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile -c constraints.txt -e '.[trainer,onnx,transformers,tensorboard,wandb,dev]'
	@# Compiles only the modules that a job imports.
	$(BIN)/python -c 'import torch._dynamo, torch.distributed.run, ddpjob.frontends.run, ddpjob.frontends.guard.api'
	touch $@

demo: install
	$(BIN)/ddpjob run --workers-per-node 2 -m ddpjob.examples.linear_regression

# For a part of the tests: make test TESTS="tests/unit -k lifecycle"
test: install
	$(if $(TESTS),$(BIN)/pytest $(TESTS),dev/test)

# For every change. It needs no Docker.
test-quick: install
	$(BIN)/pytest -q tests/unit tests/local/test_guarded_loops.py tests/local/test_loop_forms.py

# What `make test` leaves out or cuts short: the long tests, and the storms of faults at their full length.
soak: install
	dev/soak

# The front ends under the oldest releases that they protect. These go into a folder of their own, in front of .venv's.
OLDEST := transformers==4.57.1 tokenizers==0.22.1 huggingface_hub==0.36.0 accelerate==1.10.1 peft==0.17.1 trl==0.24.0 \
	datasets==4.1.1 lightning==2.4.0 pytorch-lightning==2.4.0
test-oldest: install
	$(BIN)/pip install --quiet --no-deps --upgrade --target .venv/oldest/site-packages $(OLDEST)
	PYTHONPATH=$(CURDIR)/.venv/oldest/site-packages PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 \
		$(BIN)/pytest -p pytest_timeout tests/local/test_trainer.py tests/local/test_lightning.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python -m ddpjob_operator.spec.generate --check
	$(BIN)/python dev/reference.py --check
	$(MAKE) docs
	helm lint --strict charts/ddpjob --set metrics.podMonitor.enabled=true --set networkPolicy.enabled=true --set namespaces={a} \
		--set metrics.prometheusRule.enabled=true --set metrics.dashboard.enabled=true

format: install
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

generate: install
	$(BIN)/python -m ddpjob_operator.spec.generate
	$(BIN)/python dev/reference.py

docs: install
	$(BIN)/mkdocs build --strict

images:
	$(BUILD) --target operator -t ddpjob-operator -t ddpjob-operator:$(VERSION) .
	$(BUILD) --target trainer -t ddpjob-trainer -t ddpjob-trainer:$(VERSION) .

# What a release consists of: the wheel, the chart and the two images. TAG, if given, must name this version.
dist:
	$(if $(filter-out v$(VERSION),$(TAG)),$(error the tag is $(TAG), but pyproject.toml has the version $(VERSION)))
	$(PYTHON) -m pip wheel --quiet --no-deps --wheel-dir dist .
	helm package charts/ddpjob --version $(VERSION) --app-version $(VERSION) --destination dist
	$(MAKE) images
	docker save --output dist/ddpjob-images-$(VERSION).tar ddpjob-operator:$(VERSION) ddpjob-trainer:$(VERSION)

# For the test of an upgrade. SOURCE holds the release's files.
released-operator:
	$(BUILD) --target operator -t ddpjob-operator:released $(SOURCE)

cluster: images
	dev/cluster up $(VERSION)

bucket:
	dev/bucket

# With an image as a user's own would be: Python and torch, and nothing of ours.
test-cluster: images
	printf 'FROM %s\nRUN pip show -q torch || pip install --no-cache-dir %s\n' $(DDPJOB_TRAINER_BASE) $$(grep ^torch== constraints.txt) \
		| docker build $(NETWORK) -t ddpjob-test-torch:1 -
	dev/cluster up $(VERSION) ddpjob-test-torch:1

# KUEUE and VOLCANO are their install manifests, as files or URLs. SCHEDULER_IMAGES are local images that those name.
test-schedulers: install
	$(if $(and $(KUEUE),$(VOLCANO)),,$(error give both manifests: make test-schedulers KUEUE=manifests.yaml VOLCANO=volcano-development.yaml))
	$(MAKE) test-cluster
	dev/schedulers '$(KUEUE)' '$(VOLCANO)' $(SCHEDULER_IMAGES)
	$(BIN)/pytest tests/schedulers

cluster-down:
	dev/cluster down

LOCAL_BENCHMARKS := command_start snapshots shards restart goodput peers buckets observing step_cost replica_check hogwild many_agents page
KIND_BENCHMARKS := cluster_start recovery many_jobs page_on_kind
# For a part: make bench ONLY="goodput restart". A word after a colon picks within one, as in ONLY=goodput:trainer.
ONLY ?= $(LOCAL_BENCHMARKS) $(KIND_BENCHMARKS)
ON_KIND = $(filter $(KIND_BENCHMARKS) $(KIND_BENCHMARKS:=:%),$(ONLY))
measure = $(foreach part,$(1),echo; echo "== $(part)"; \
	$(BIN)/python -u benchmarks/$(subst :,.py --only ,$(part))$(if $(findstring :,$(part)),,.py) || failed="$$failed $(part)";)

# The cluster starts after the local parts, since it would take a share of their cores. A part that fails stops no other.
bench: install
	@$(call measure,$(filter-out $(ON_KIND),$(ONLY))) \
	$(if $(ON_KIND),$(MAKE) cluster || exit; $(call measure,$(ON_KIND))) \
	[ -z "$$failed" ] || { echo "These parts failed:$$failed" >&2; exit 1; }
