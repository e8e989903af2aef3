#!/bin/sh
# Answers one HTTP request on standard input: with its first line, or after an upgrade with an echo.
read -r request
while read -r header && [ ${#header} -gt 1 ]; do
    case $header in [Uu]pgrade:*) upgrade=$header ;; esac
done
if [ "$upgrade" ]; then
    printf 'HTTP/1.1 101 Switching Protocols\r\nConnection: upgrade\r\n%s\n\r\n' "$upgrade"
    exec cat
fi
printf 'HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s' ${#request} "$request"
