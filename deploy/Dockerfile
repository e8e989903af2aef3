# To build and run it:
#
#   docker build -f deploy/Dockerfile -t simmer .
#   docker run --privileged --cgroupns=host -v /dev:/dev -v simmer:/var/lib/simmer \
#     -p 127.0.0.1:8787:8787 -e SIMMER_API_KEY simmer
#
# Sandboxes end with the container, and start from their files in the next.
FROM rust:1-bookworm AS build
COPY . /src
RUN cargo install --locked --path /src/cli --root /usr/local

FROM debian:bookworm-slim
RUN apt-get update \
 && apt-get install -y --no-install-recommends ca-certificates e2fsprogs nodejs python3 \
 && rm -rf /var/lib/apt/lists/*
COPY --from=build /usr/local/bin/simmer /usr/bin/simmer
EXPOSE 8787
CMD ["simmer", "serve", "--listen", "0.0.0.0:8787", "--backend", "namespace"]
