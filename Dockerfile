# One image for the broker, the workers and clients. Add what your tasksets import in an image that
# starts FROM this one. With --build-arg EXTRAS=local it can also serve a small model.
FROM python:3.11-slim-bookworm AS build
ARG EXTRAS=""
WORKDIR /src
COPY . .
RUN python -m venv /opt/rollpool \
    && /opt/rollpool/bin/pip install --no-cache-dir -c constraints.txt ".${EXTRAS:+[$EXTRAS]}"

FROM python:3.11-slim-bookworm
# A new volume takes its owner from the folder that it is mounted on.
RUN apt-get update \
    && apt-get install -y --no-install-recommends curl tini \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --create-home rollpool \
    && install -d -o rollpool -g rollpool /srv/rollpool /srv/rollpool/key \
        /srv/rollpool/worker-key /srv/rollpool/state /srv/rollpool/runs /srv/rollpool/models
COPY --from=build /opt/rollpool /opt/rollpool
ENV PATH="/opt/rollpool/bin:$PATH"
USER 10001:10001
WORKDIR /srv/rollpool
# For a broker or worker that was started with --http 8080.
HEALTHCHECK CMD ["curl", "-fsS", "--noproxy", "*", "http://127.0.0.1:8080/healthz"]
ENTRYPOINT ["tini", "--"]
CMD ["rollpool", "--help"]
