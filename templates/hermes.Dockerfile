FROM template:superserve/python-3.11
RUN apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends tmux \
 && rm -rf /var/lib/apt/lists/*
RUN python3 -m venv /opt/hermes && /opt/hermes/bin/pip install --no-cache-dir hermes-agent \
 && ln -s /opt/hermes/bin/hermes /usr/local/bin/hermes && hermes --version
