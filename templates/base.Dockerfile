FROM debian:bookworm-slim
RUN apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
      ca-certificates curl git iproute2 nodejs procps python3 python3-pip python-is-python3 sudo \
 && rm -rf /var/lib/apt/lists/*
RUN (id user || useradd --create-home --shell /bin/bash user) \
 && chown user:user /home/user && chmod 755 /home/user \
 && echo 'user ALL=(ALL:ALL) NOPASSWD: ALL' >/etc/sudoers.d/user && chmod 440 /etc/sudoers.d/user
# A sandbox has no system to protect from pip.
ENV PIP_BREAK_SYSTEM_PACKAGES=1 PIP_ROOT_USER_ACTION=ignore
WORKDIR /home/user
