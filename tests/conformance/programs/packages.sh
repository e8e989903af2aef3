# Makes a package called `greeting`, in the current folder, for each package manager named.
# shellcheck shell=bash
set -euo pipefail

make_apt() {
    mkdir -p apt deb/DEBIAN deb/usr/share
    echo 'from apt' >deb/usr/share/greeting
    printf '%s\n' 'Package: greeting' 'Version: 1' 'Architecture: all' 'Maintainer: nobody' \
        'Description: a greeting' | tee deb/DEBIAN/control >apt/Packages
    dpkg-deb -Zgzip --build deb apt/greeting.deb
    printf 'Filename: ./greeting.deb\nSize: %s\nSHA256: %s\n' "$(stat -c %s apt/greeting.deb)" \
        "$(sha256sum apt/greeting.deb | cut -d' ' -f1)" >>apt/Packages
}

make_pip() {
    local wheel=greeting-1-py3-none-any.whl info=greeting-1.dist-info
    mkdir -p pip/greeting $info
    echo 'from pip' >greeting.txt
    printf '%s\n' 'Metadata-Version: 2.1' 'Name: greeting' 'Version: 1' >$info/METADATA
    printf '%s\n' 'Wheel-Version: 1.0' 'Root-Is-Purelib: true' 'Tag: py3-none-any' >$info/WHEEL
    touch $info/RECORD
    /usr/bin/python3 -m zipfile -c $wheel greeting.txt $info
    echo "<!DOCTYPE html><a href='https://b.test/files/$wheel'>$wheel</a>" >pip/greeting/index.html
}

make_npm() {
    local about='"name": "greeting", "version": "1.0.0"'
    mkdir npm package
    echo 'from npm' >package/greeting.txt
    echo "{$about}" >package/package.json
    tar -czf greeting.tgz package
    printf '{"name": "greeting", "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": {%s, %s}}}' \
        "$about" '"dist": {"tarball": "https://a.test/files/greeting.tgz"}' >npm/greeting
}

make_git() {
    git init --quiet repo
    echo 'from git' >repo/greeting.txt
    git -C repo add .
    git -C repo -c user.name=nobody -c user.email=nobody@a.test commit --quiet -m Greet
}

for manager; do "make_$manager"; done
