FROM template:superserve/base
RUN apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
      default-jdk-headless g++ golang-go lua5.4 mono-mcs node-typescript perl php-cli \
      python3-numpy python3-pytest r-base-core ruby rustc sqlite3 \
 && rm -rf /var/lib/apt/lists/* /etc/sudoers.d/user
# In a microVM, root could tamper with what measures it.
USER user
