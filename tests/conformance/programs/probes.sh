# Ways to try the network. Each prints what it reached, or fails. Most need no new process,
# since one costs a second under emulation.
# shellcheck shell=bash
trap '' PIPE

get() { curl --silent --show-error "$@"; }

status() { get --output /dev/null --write-out '%{http_code}' "$@"; }

# lookup NAME: its IPv4 addresses.
lookup() {
    local found address kind
    found=$(getent ahostsv4 "$1") || return
    while read -r address kind _; do [[ $kind != STREAM ]] || echo "$address"; done <<<"$found"
}

# hear HOST [PORT]: the first line from a server that speaks first.
hear() {
    local line
    { read -r line <&3 && echo "$line"; } 3<>"/dev/tcp/$1/${2:-25}"
}

# say HOST PORT FORMAT: the first line of the answer.
say() {
    local line
    # shellcheck disable=SC2059
    { printf "$3" >&3 && read -r line <&3 && echo "$line"; } 3<>"/dev/tcp/$1/$2"
}

# greet HOST [PORT]: like `hear`, but refused at once, since the gateway need not wait for a name.
greet() { say "$1" "${2:-25}" 'hello\n'; }

# request HOST: the one-line body of a 200, over the connection on descriptor 3.
request() {
    local line
    printf -v line 'GET / HTTP/1.1\r\nHost: %s\r\n\r\n' "$1"
    echo -n "$line" >&3 && read -r line <&3 && [[ $line == *' 200 '* ]] || return
    while read -r line <&3 && [[ $line != $'\r' ]]; do :; done
    read -r line <&3 && echo "$line"
}

# http ADDRESS [HOST [PORT]]
http() { request "${2:-$1}" 3<>"/dev/tcp/$1/${3:-80}"; }

# hold NAME HOST [PORT]: opens a connection that outlives this exec, for `poke`.
hold() {
    mkfifo "/tmp/$1.in" "/tmp/$1.out"
    while read -r _ <"/tmp/$1.in"; do
        if [[ ${3-} == 80 ]]; then
            request "$2" >/dev/null
        else
            echo ping >&3 && read -r _ <&3
        fi && state=open || state=cut
        echo $state >"/tmp/$1.out"
    done 3<>"/dev/tcp/$2/${3:-7}" >/dev/null 2>&1 &
    poke "$1"
}

poke() {
    local state
    echo >"/tmp/$1.in" && read -r state <"/tmp/$1.out" && echo "$state"
}
