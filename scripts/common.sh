# Sourced by the other scripts. Sets $repo, $target and $assets.
# shellcheck shell=bash disable=SC2034

repo=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
target=$(realpath -m "${CARGO_TARGET_DIR:-$repo/target}")
assets=$target/test-assets
# Debian keeps mkfs.ext4 and debootstrap off an ordinary user's PATH.
PATH=$PATH:/usr/sbin:/sbin
# Tests and packages have files that other users must read.
umask 022

say() { echo "==> $*" >&2; }

die() {
    echo "error: $*" >&2
    exit 1
}

# sudo would replace PATH, and with it the firecracker that the caller chose.
as_root() {
    if ((EUID == 0)); then "$@"; else sudo env "PATH=$PATH" "$@"; fi
}

# Installs those of the named Debian packages that are missing.
need_packages() {
    local package missing=()
    for package; do
        [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] ||
            missing+=("$package")
    done
    ((${#missing[@]})) || return 0
    command -v apt-get >/dev/null || die "this is not Debian; install these yourself: ${missing[*]}"
    say "installing ${missing[*]}"
    update_package_lists
    as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends \
        -o DPkg::Lock::Timeout=300 "${missing[@]}" >/dev/null
}

# One unreachable third-party source must not stop us: a package that we need will fail by name.
update_package_lists() {
    as_root apt-get update -qq || say "some package lists could not be updated"
}

# Unpacks a Debian package into a folder, so that none of its scripts or services run.
unpack_package() {
    local package=$1 folder=$2
    mkdir -p "$folder"
    (cd "$folder" && apt-get download -qq -o "APT::Sandbox::User=$(id -un)" "$package")
    dpkg-deb -x "$folder"/*.deb "$folder"
    rm "$folder"/*.deb
}

# cached PATH STAMP COMMAND...: runs `COMMAND... PATH` unless it last finished with this stamp.
cached() (
    path=$1 stamp=$2
    shift 2
    mkdir -p "$(dirname "$path")"
    exec 9>"$path.lock"
    flock 9
    [[ -e $path && $(cat "$path.stamp" 2>/dev/null) == "$stamp" ]] && exit
    say "making ${path#"$repo"/}"
    rm -f "$path.stamp"
    rm -rf --one-file-system "$path" 2>/dev/null || as_root rm -rf --one-file-system "$path"
    "$@" "$path"
    echo "$stamp" >"$path.stamp"
)

unpack_registry() {
    update_package_lists
    unpack_package docker-registry "$1"
}

# What makes and serves test images. The registry is unpacked: installing it would start a service.
need_image_tools() {
    need_packages apache2-utils busybox-static musl-tools skopeo
    PATH=$PATH:$target/tools/registry/usr/bin
    command -v docker-registry >/dev/null || cached "$target/tools/registry" 1 unpack_registry
}

# Debian 12's own runsc has no systrap. The backport is fetched with package lists of its own, so the host's stay as they are.
unpack_runsc() {
    local release mirror options
    release=$(source /etc/os-release && echo "$VERSION_CODENAME")
    mirror=$(debian_mirror)
    [[ $release != bookworm ]] || release+=-backports
    mkdir -p "$1"/apt/{lists/partial,none}
    echo "deb ${mirror:?apt knows no mirror of Debian} $release main" >"$1/apt/sources.list"
    options=(-qq -o "Dir::Etc::SourceList=$1/apt/sources.list" -o "Dir::Etc::SourceParts=$1/apt/none"
        -o "Dir::State::Lists=$1/apt/lists" -o "Dir::Cache=$1/apt" -o "APT::Sandbox::User=$(id -un)")
    apt-get "${options[@]}" update
    (cd "$1/apt" && apt-get "${options[@]}" download "runsc/$release")
    dpkg-deb -x "$1"/apt/*.deb "$1"
    rm -rf "$1/apt"
}

need_runsc() {
    cached "$target/tools/runsc" 1 unpack_runsc
    PATH=$target/tools/runsc/usr/bin:$PATH
}

# Prints the mirror that this host gets its own release from, or nothing.
debian_mirror() {
    # shellcheck disable=SC2016
    apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' "Codename: $(source /etc/os-release && echo "$VERSION_CODENAME")" |
        grep -m1 -E '^https?:' || true
}

# Prints the folder of the newest PostgreSQL's programs, or nothing.
postgres_folder() { compgen -G '/usr/lib/postgresql/*/bin/initdb' | sort -V | tail -n 1 | sed 's|/initdb$||' || true; }

# Sets $postgres. With no database of its own, the package has no service to start.
need_postgres() {
    local setting=/etc/postgresql-common/createcluster.d/simmer-tests.conf status=0
    if [[ -z ${SIMMER_TEST_POSTGRES-}$(postgres_folder) ]]; then
        as_root mkdir -p "$(dirname "$setting")"
        echo 'create_main_cluster = false' | as_root tee "$setting" >/dev/null
        (need_packages postgresql) || status=$?
        as_root rm -f "$setting"
    fi
    postgres=${SIMMER_TEST_POSTGRES:-$(postgres_folder)}
    return $status
}

# 4.18 refuses writes for its first 15 s, which every test would wait out.
install_seaweedfs() {
    micromamba create --quiet --yes --prefix "$1" --channel conda-forge seaweedfs=4.09 >/dev/null
}

# What the cluster's tests start. Debian has no SeaweedFS, so without micromamba they may skip.
need_cluster_tools() {
    need_packages curl nftables
    need_postgres
    PATH=$PATH:$target/tools/seaweedfs/bin
    if ! command -v weed >/dev/null && command -v micromamba >/dev/null; then
        cached "$target/tools/seaweedfs" "$(declare -f install_seaweedfs | sha256sum)" install_seaweedfs
    fi
}

# Prints why Firecracker cannot be tested here, or nothing.
firecracker_obstacle() {
    if [[ $(uname -m) != x86_64 ]]; then
        echo "the tests' guest kernel is for x86-64"
    elif ! command -v firecracker >/dev/null || ! command -v jailer >/dev/null; then
        echo "firecracker and jailer, from an official release, are not both on PATH"
    fi
}

# The flag comes first: some clouds offer a paravirtual /dev/kvm on which stock guests hang.
has_hardware_kvm() { grep -qwE 'vmx|svm' /proc/cpuinfo && [[ -e /dev/kvm ]]; }

has_node_20() { node -e 'process.exit(+(parseInt(process.versions.node) < 20))' 2>/dev/null; }

need_rust() {
    command -v cargo >/dev/null || die "cargo is not on PATH: install Rust with rustup"
    need_packages build-essential e2fsprogs python3 curl
}

# Builds every test and sets $conformance and $simmer. The whole workspace, so that features
# resolve as they do for `cargo test --workspace` and nothing is compiled twice.
build_tests() {
    conformance=$(cd "$repo" && cargo test --workspace --no-run --message-format=json-render-diagnostics |
        sed -n 's|.*"executable":"\([^"]*/conformance-[^"]*\)".*|\1|p')
    [[ $conformance ]] || die "cargo built no conformance suite"
    simmer=$(dirname "$(dirname "$conformance")")/simmer
}

# part NAME COMMAND...: runs the command, and adds its verdict to $summary and $failed.
summary=() failed=0
part() {
    local name=$1 start=$SECONDS verdict=passed
    shift
    say "$name"
    "$@" || verdict=FAILED failed=1
    summary+=("$verdict  $name ($((SECONDS - start)) s)")
}
