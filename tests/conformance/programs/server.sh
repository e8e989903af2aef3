#!/bin/sh
# A web server that holds random state in memory, and renews it on SIGHUP.
random() { head -c 16 /dev/urandom | md5sum | cut -c -32; }
renew() { echo "$born $(random) $(cat /run/who)" >/run/state && mv /run/state /run/www/state; }

born=$(random)
mkdir -p /run/www
echo nobody >/run/who
echo $$ >/run/server.pid
trap renew HUP
renew
# Slower than a claim, so that one which did not wait would find nothing.
sleep 0.3
httpd -p 8080 -h /run/www
while :; do
    sleep 3000 &
    wait $!
done
