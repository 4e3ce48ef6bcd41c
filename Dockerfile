# Any image with Python 3.11 or later as python3, and its venv module.
ARG BASE=python:3.12-slim

FROM ${BASE} AS build
ENV PIP_NO_CACHE_DIR=1
# Everything that is downloaded is pinned, with its hashes, in requirements/. `make lock` renews it.
COPY requirements /requirements
RUN python3 -m venv /opt/build \
 && /opt/build/bin/pip install --no-compile --require-hashes --only-binary :all: \
    --requirement /requirements/build.txt \
 && python3 -m venv /opt/laststep \
 && /opt/laststep/bin/pip install --no-compile --require-hashes --only-binary :all: \
    --requirement /requirements/image.txt
COPY . /src
# With --no-index, the install fails if the lock file lacks something that the wheel needs.
# Hash-based bytecode stays valid when a registry or a builder rewrites file times.
RUN /opt/build/bin/pip wheel --no-index --no-deps --no-build-isolation --wheel-dir /dist /src \
 && /opt/laststep/bin/pip install --no-compile --no-index /dist/laststep-*.whl \
 && /opt/laststep/bin/pip uninstall --yes pip setuptools \
 && python3 -m compileall -q -j 0 --invalidation-mode unchecked-hash /opt/laststep/lib

FROM ${BASE}
# Slim images ship no bytecode, and a read-only container would compile it at every start.
RUN python3 -m compileall -q -x '/(tests?|site-packages)/' \
    "$(python3 -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')"
COPY --from=build /opt/laststep /opt/laststep
ENV PATH=/opt/laststep/bin:$PATH PYTHONUNBUFFERED=1
# Numeric, so that the kubelet can check runAsNonRoot.
USER 65532:65532
CMD ["python", "-m", "laststep_operator"]
