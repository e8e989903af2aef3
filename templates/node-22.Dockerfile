FROM node:22-bookworm-slim
RUN apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
      ca-certificates curl git procps python3 sudo \
 && rm -rf /var/lib/apt/lists/*
RUN (! id node || userdel --remove node) \
 && (id user || useradd --create-home --shell /bin/bash user) \
 && chown user:user /home/user && chmod 755 /home/user \
 && echo 'user ALL=(ALL:ALL) NOPASSWD: ALL' >/etc/sudoers.d/user && chmod 440 /etc/sudoers.d/user
WORKDIR /home/user
