BIN := .venv/bin

.PHONY: demo test test-clients test-guest lint lock environment test-packages client-packages

demo: environment
	scripts/as-root $(BIN)/gatekeeper demo

test: environment test-packages
	scripts/as-root $(BIN)/pytest -p no:cacheprovider -n 2 --dist loadfile $(ARGS)

test-clients: environment test-packages client-packages
	scripts/as-root $(BIN)/pytest -p no:cacheprovider -n 2 tests/clients -m "" $(ARGS)

# Bounds under cgroup v2 and systemd, in an emulated guest. Too slow for CI.
test-guest: environment
	@scripts/install-packages e2fsprogs mmdebstrap qemu-system-x86
	scripts/as-root scripts/test-in-guest $(ARGS)

lint: environment
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Needs uv. The lock holds names and versions only, so it installs from any index or mirror.
lock:
	uv pip compile --quiet --no-header --no-annotate --python-version 3.12 --python-platform linux \
		--group dev pyproject.toml --output-file requirements.lock
	uv pip compile --quiet --no-header --no-annotate --python-version 3.13 --python-platform linux \
		--group clients --output-file requirements-clients.lock

environment:
	@scripts/install-packages bubblewrap libnftables1 libseccomp2 util-linux iproute2 curl ca-certificates
	@scripts/build-environment

test-packages:
	@scripts/install-packages bind9-dnsutils git iputils-ping musl-tools nftables openssl python3 tinyproxy-bin wget
	@scripts/install-server nginx-light nginx

client-packages:
	@scripts/install-clients
