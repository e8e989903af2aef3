FROM template:superserve/node-22
RUN apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends tmux \
 && rm -rf /var/lib/apt/lists/*
RUN npm install --global openclaw && npm cache clean --force && openclaw --version
