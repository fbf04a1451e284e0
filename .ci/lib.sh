# What the steps share. The installers put everything under $CI_CACHE, or to the system through apt.
set -euo pipefail

export CI_CACHE="${CI_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/hccl-rs-ci}"
mkdir -p "$CI_CACHE"

# need_apt PACKAGE...: installs Debian packages unless all are present.
need_apt() {
    [ "$(dpkg-query -W -f '${db:Status-Status}\n' "$@" 2>/dev/null | grep -cx installed)" = $# ] && return
    local sudo=()
    [ "$(id -u)" = 0 ] || sudo=(sudo)
    "${sudo[@]}" apt-get -o DPkg::Lock::Timeout=300 update -qq
    "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive \
        apt-get -o DPkg::Lock::Timeout=300 install -y -qq --no-install-recommends "$@" >/dev/null
}

# need_conda NAME PACKAGE...: makes the conda-forge environment $CI_CACHE/NAME, with micromamba.
need_conda() {
    local prefix="$CI_CACHE/$1"
    shift
    [ "$(cat "$prefix/.packages" 2>/dev/null)" = "$*" ] && return
    rm -rf "$prefix"
    micromamba create -q -y -p "$prefix" -c conda-forge "$@"
    echo "$*" >"$prefix/.packages"
}

# need_pip PACKAGE...: installs Python packages into $CI_CACHE/venv.
need_pip() {
    if [ ! -x "$CI_CACHE/venv/bin/pip" ]; then
        python3 -c 'import ensurepip' 2>/dev/null || need_apt python3-venv
        python3 -m venv "$CI_CACHE/venv"
    fi
    "$CI_CACHE/venv/bin/pip" install -q "$@"
}

# A step says this once it has compiled into a folder of its own. `.ci/run` does that much of it
# early, with the CPU time that the other steps leave.
end_of_build() { [ -z "${CI_BUILD_ONLY:-}" ] || exit 0; }
