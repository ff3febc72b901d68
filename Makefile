PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Django 6 needs Python 3.12. Without one, its tests are skipped.
PYENV_VERSIONS := $(or $(PYENV_ROOT),$(HOME)/.pyenv)/versions
PYTHONS := python3.13 $(wildcard $(PYENV_VERSIONS)/3.1[3-9]*/bin/python $(PYENV_VERSIONS)/3.12*/bin/python) python3.12 python3
NEWER_PYTHON ?= $(shell for python in $(PYTHONS); do \
	$$python -c 'import sys, ensurepip; sys.exit(sys.version_info < (3, 12))' 2>/dev/null && echo $$python && break; done)
# Under root the servers run as nobody, who must be able to read this folder.
SERVERS ?= .servers
PACKAGE_mysql := mysql-server-core
PACKAGE_mariadb := mariadb-server
PACKAGE_postgres := postgresql

.PHONY: demo docs test test-newest test-oracle test-versions test-wagtail lint calm chaos silence screenshots
.PHONY: peers bench bench-redis bench-sql bench-ordinary bench-scale bench-features bench-limits bench-django soak
.PHONY: test-celery-apps bench-celery

demo: .venv-demo/installed
	.venv-demo/bin/workhorse-tui --demo

# Writes docs/reference/api/ anew, and builds the manual as a site. A broken link fails it.
docs: .venv-docs/installed
	.venv-docs/bin/python tools/api_reference.py
	.venv-docs/bin/sphinx-build --quiet --fresh-env --fail-on-warning --conf-dir docs . site
	@echo "Open site/docs/index.html"

# Compiled first, or each of the many processes that the tests start would do it where bytecode is not kept.
test: $(VENV)/installed $(if $(NEWER_PYTHON),.venv-django/installed)
	$(BIN)/python -m compileall -q workhorse tui tests
	$(if $(NEWER_PYTHON),.venv-django/bin/python -m compileall -q workhorse tui tests)
	$(BIN)/pytest -q -n 5 --dist worksteal $(ARGS)

test-versions:
	$(MAKE) test VENV=.venv-lowest LOWEST=1
	$(MAKE) test VENV=.venv-newest PYTHON=$(or $(NEWER_PYTHON),$(error name a newer Python with NEWER_PYTHON=))

# A site made by `wagtail start`, on each Django, beside a worker.
test-wagtail: $(VENV)/installed .venv-wagtail-5/installed .venv-wagtail-6/installed
	$(BIN)/pytest -q tests/django/wagtail_site.py $(ARGS)

.venv-wagtail-%/installed: pyproject.toml
	$(or $(NEWER_PYTHON),$(error Django 6 needs Python 3.12 or newer: name one with NEWER_PYTHON=)) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --editable '.[postgres]' 'Django==$*.*' wagtail
	touch $@

test-celery-apps: .venv-celery-apps/installed
	.venv-celery-apps/bin/python -m tests.celery.real_applications $(ARGS)

.venv-celery-apps/installed: pyproject.toml tests/celery/real-applications.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --editable '.[celery]' --requirement tests/celery/real-applications.txt
	touch $@

# It needs Debian's postgresql-15-orafce.
test-oracle: $(VENV)/installed
	$(BIN)/python -m pip install --quiet seerdb==3.3.0
	$(BIN)/pytest -q tests/db/oracle_emulator/check_driver.py

test-newest: test-newest-mysql test-newest-mariadb test-newest-postgres

# The suite, a calm run and a chaos run, on one server of Debian unstable. MySQL runs in MariaDB's place.
test-newest-%: DATABASE = $(subst mysql,mariadb,$*)
test-newest-%: $(SERVERS)/%/fetched
	export PATH="$(abspath $(SERVERS))/$*/bin:$$PATH" $(if $(filter mysql,$*),WORKHORSE_TEST_MYSQL=1) && \
	$(MAKE) test ARGS="-k $(DATABASE)" && $(MAKE) calm ARGS="--db $(DATABASE)" && $(MAKE) chaos ARGS="--db $(DATABASE)"

.PRECIOUS: $(SERVERS)/%/fetched
$(SERVERS)/%/fetched:
	tools/fetch_server.sh $(@D) $(PACKAGE_$*)
	touch $@

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --num-workers 2
	$(BIN)/lint-imports

calm chaos silence: $(VENV)/installed
	$(BIN)/python -m tests.chaos $@ $(ARGS)

# Without npm, the benchmark says that it skips Graphile Worker.
peers: .venv-peers/installed $(if $(shell command -v npm),.node-peers/installed)

bench: bench-redis bench-sql

bench-redis: $(VENV)/installed .venv-peers/installed
	$(BIN)/python -m benchmarks.real $(ARGS)

bench-sql: $(VENV)/installed peers
	$(BIN)/python -m benchmarks.peers $(ARGS)

bench-ordinary: $(VENV)/installed
	$(BIN)/python -m benchmarks.ordinary $(ARGS)

bench-scale: $(VENV)/installed
	$(BIN)/python -m benchmarks.scale
	$(BIN)/python -m benchmarks.schedules
	$(BIN)/python -m benchmarks.cli
	$(BIN)/python -m benchmarks.console

bench-features: $(VENV)/installed
	$(BIN)/python -m benchmarks.features $(ARGS)

bench-limits: $(VENV)/installed
	$(BIN)/python -m benchmarks.limits $(ARGS)

bench-celery: $(VENV)/installed
	$(BIN)/python -m benchmarks.celery_tasks $(ARGS)

bench-django: $(VENV)/installed .venv-django/installed
	.venv-django/bin/python -m pip install --quiet --requirement benchmarks/django-requirements.txt
	$(BIN)/python -m benchmarks.django_tasks $(ARGS)

soak: $(VENV)/installed
	$(BIN)/python -m benchmarks.soak $(ARGS)

screenshots: $(VENV)/installed
	$(BIN)/python -m screenshots.take

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(if $(LOWEST),$(BIN)/python tools/lowest_versions.py > $(VENV)/lowest.txt)
	$(BIN)/python -m pip install --quiet --editable '.[dev]' $(if $(LOWEST),--constraint $(VENV)/lowest.txt)
	touch $@

# It has an older release of the backport of django.tasks than the main environment.
.venv-django/installed: pyproject.toml
	$(or $(NEWER_PYTHON),$(error Django 6 needs Python 3.12 or newer: name one with NEWER_PYTHON=)) -m venv .venv-django
	.venv-django/bin/python -m pip install --quiet --editable '.[django,postgres]' 'Django>=6' django-tasks==0.9.0
	touch $@

# It has no extras and no tools. Python compiles only the modules that the demo imports.
.venv-demo/installed: pyproject.toml
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/python -m pip install --quiet --no-compile --editable .
	touch $@

.venv-docs/installed: docs/requirements.txt
	$(PYTHON) -m venv .venv-docs
	.venv-docs/bin/python -m pip install --quiet --requirement $<
	touch $@

.venv-peers/installed: benchmarks/peer-requirements.txt
	$(PYTHON) -m venv --clear .venv-peers
	.venv-peers/bin/python -m pip install --quiet --requirement $<
	touch $@

.node-peers/installed:
	npm install --prefix .node-peers --no-save --no-package-lock --ignore-scripts --silent graphile-worker@0.17
	touch $@
