BIN := .venv/bin
PREFIX ?= /usr/local
# Each worker collects every test, which takes half as long from bytecode. Under sudo, none is written.
PYTEST = environment="$$(scripts/test-environment)" && \
	PYTHONDONTWRITEBYTECODE= scripts/as-root "$$environment/bin/pytest" -p no:cacheprovider
OPTIMISED = environment="$$(scripts/test-environment)" && scripts/as-root "$$environment/bin/python"

.PHONY: demo install docs test test-unit test-slow test-clients test-kubernetes test-service test-boot test-guest bench soak fuzz lint lock
.PHONY: environment wheels test-packages client-packages

demo: environment
	scripts/as-root $(BIN)/gatekeeper demo

install: wheels
	$(if $(DESTDIR),,scripts/as-root) env DESTDIR="$(DESTDIR)" PREFIX="$(PREFIX)" scripts/install-host

docs: environment
	$(BIN)/python docs/generate.py

# More workers than two cores can run, since system tests also wait. tests/conftest.py orders the files.
test: environment test-packages
	$(PYTEST) -n 4 --dist loadfile --no-loadscope-reorder -m "not slow and not heavy" $(ARGS)

test-unit: environment test-packages
	$(PYTEST) -n 2 --dist worksteal --hypothesis-profile=quick -m "not system and not heavy" --ignore tests/system $(ARGS)

test-slow: environment test-packages
	$(PYTEST) -n 2 --dist worksteal -m slow tests/fuzz tests/soak tests/system $(ARGS)

test-clients: environment test-packages client-packages
	scripts/as-root $(BIN)/pytest -p no:cacheprovider -n 2 tests/clients -m "" $(ARGS)

test-kubernetes: environment
	@scripts/build-images
	$(PYTEST) tests/kubernetes/cluster -m "" $(ARGS)

test-service: wheels
	@scripts/install-packages fish git systemd zsh
	@scripts/install-server prometheus prometheus
	scripts/as-root $(BIN)/pytest -p no:cacheprovider tests/service -m heavy $(ARGS)

# The installed unit, in a container that boots systemd. Not every machine can nest one, so CI leaves it out.
test-boot: wheels
	@scripts/install-packages mmdebstrap systemd-container
	scripts/as-root scripts/build-boot-tree
	scripts/as-root $(BIN)/pytest -p no:cacheprovider tests/service/boot.py $(ARGS)

# Bounds under cgroup v2 and systemd, in an emulated guest. Too slow for CI.
test-guest: environment
	@scripts/install-packages e2fsprogs mmdebstrap qemu-system-x86
	scripts/as-root scripts/test-in-guest $(ARGS)

bench: environment
	@scripts/install-peers
	$(OPTIMISED) -m bench $(ARGS)

soak: environment test-packages
	$(OPTIMISED) -m tests.soak $(ARGS)

fuzz: environment test-packages
	$(BIN)/pip install --quiet --no-deps --requirement requirements-fuzz.lock
	scripts/as-root $(BIN)/python -m tests.fuzz $(ARGS)

lint: environment
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo
	@scripts/install-packages golang-go
	cd cni && ! gofmt -l . | grep . && CGO_ENABLED=0 go vet .

# Needs uv. The lock holds names and versions only, so it installs from any index or mirror.
lock:
	uv pip compile --quiet --no-header --no-annotate --python-version 3.12 --python-platform linux \
		--group dev pyproject.toml --output-file requirements.lock
	uv pip compile --quiet --no-header --no-annotate --python-version 3.13 --python-platform linux \
		--group clients --output-file requirements-clients.lock
	uv pip compile --quiet --no-header --no-annotate --python-version 3.12 --python-platform linux \
		--group aider --output-file requirements-aider.lock
	uv pip compile --quiet --no-header --no-annotate --python-version 3.12 --python-platform linux \
		--group fuzz --output-file requirements-fuzz.lock

environment:
	@scripts/install-packages bubblewrap libnftables1 libseccomp2 util-linux iproute2 curl ca-certificates
	@scripts/build-environment
	@$(BIN)/python -m compileall -q gatekeeper # the tests start it hundreds of times, and write no bytecode

# gatekeeper, what it depends on and what builds it, at the locked versions.
wheels: environment
	@scripts/install-packages patchelf
	rm -rf build/wheels
	$(BIN)/pip wheel --quiet --no-build-isolation --constraint requirements.lock --wheel-dir build/wheels . hatchling

test-packages:
	@scripts/install-packages bind9-dnsutils containernetworking-plugins git golang-go iputils-ping musl-tools nftables \
		openssl python3 tinyproxy-bin wget
	@scripts/install-server nginx-light nginx
	@scripts/install-server rsyslog-openssl rsyslog

client-packages:
	@scripts/install-clients
