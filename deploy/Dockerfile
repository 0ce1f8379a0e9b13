# From the repository's root: docker build -f deploy/Dockerfile -t deltafan .
FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry --mount=type=cache,target=/src/target \
    cargo install --locked --path crates/deltafan --root /out

# It has deltafan, deltafan-center, deltafan-relay and deltafan-agent.
FROM debian:bookworm-slim
# The directories exist so that a new volume mounted on one belongs to the user.
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates curl \
    && rm -rf /var/lib/apt/lists/* \
    && groupadd --gid 10001 deltafan \
    && useradd --uid 10001 --gid 10001 --home-dir /var/lib/deltafan --no-create-home deltafan \
    && install -d -o deltafan -g deltafan -m 700 /var/lib/deltafan /etc/deltafan/keys /etc/deltafan/join \
        /etc/deltafan/edge \
    && install -d -o deltafan -g deltafan -m 755 /etc/deltafan/metrics
COPY --from=build /out/bin/ /usr/local/bin/
USER 10001:10001
WORKDIR /var/lib/deltafan
EXPOSE 7400/tcp 7401/udp 7401/tcp 7410/tcp 7420/tcp
CMD ["deltafan", "--help"]
