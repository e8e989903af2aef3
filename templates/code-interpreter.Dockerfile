FROM template:superserve/python-ml
RUN apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
      default-jdk-headless npm r-cran-irkernel \
 && rm -rf /var/lib/apt/lists/*
RUN pip install --no-cache-dir e2b-charts ipython ipykernel jjava jupyterlab pillow
RUN npm install --global --no-audit --no-fund tslab \
 && tslab install --python=python3 --prefix=/usr/local \
 && rm -rf /root/.npm
