# The image that the Helm chart runs. BASE can be any Debian or Ubuntu whose python3 is 3.12 or newer.
# Their Python is built with profile-guided optimisation.
ARG BASE=debian:13-slim

FROM ${BASE} AS system
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates libnftables1 libseccomp2 python3 \
    && rm -rf /var/lib/apt/lists/*

# Installs into /opt/gatekeeper from outside it, so that pip and the build's tools stay out of the image.
FROM system AS dependencies
RUN apt-get update && apt-get install --yes --no-install-recommends python3-venv
WORKDIR /source
COPY pyproject.toml requirements.lock ./
ENV PIP_CONSTRAINT=/source/requirements.lock PIP_NO_CACHE_DIR=1
RUN python3 -m venv /opt/build \
    && /opt/build/bin/pip install hatchling \
    && python3 -m venv --without-pip /opt/gatekeeper \
    && python3 -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"], sep="\n")' > needed \
    && /opt/build/bin/pip --python /opt/gatekeeper/bin/python install --only-binary :all: --requirement needed

FROM dependencies AS program
COPY . .
RUN /opt/build/bin/pip wheel --no-deps --no-build-isolation --wheel-dir /wheels . \
    && /opt/build/bin/pip --python /opt/gatekeeper/bin/python install --no-deps --root /program /wheels/*.whl

# The CNI plugin is a static program, since it runs on the node.
FROM system AS go
RUN apt-get update && apt-get install --yes --no-install-recommends golang-go

FROM go AS plugin
WORKDIR /source
COPY cni .
RUN CGO_ENABLED=0 GOCACHE=/tmp/go go build -trimpath -ldflags='-s -w' -o /gatekeeper-cni . && rm -r /tmp/go

FROM system
COPY --from=dependencies /opt/gatekeeper /opt/gatekeeper
COPY --from=plugin /gatekeeper-cni /usr/local/libexec/gatekeeper-cni
COPY --from=program /program /
ENV PATH=/opt/gatekeeper/bin:$PATH
ENTRYPOINT ["gatekeeper"]
