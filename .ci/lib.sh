# What the steps share. The installers put everything under $CI_CACHE, or to the system through apt.
set -euo pipefail

export CI_CACHE="${CI_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/hccl-rs-ci}"
mkdir -p "$CI_CACHE"

# The outside data: facts about CANN that are not in this repository. See CONTRIBUTING.md.
shared=${SHARED_DIR:-../shared}
NO_DATA="there is no $shared/cann. Set SHARED_DIR to the folder that holds cann/"
has_data() { [ -d "$shared/cann" ]; }

target_dir=$(realpath -m "${CARGO_TARGET_DIR:-target}")
hccl_rs=$target_dir/debug/hccl-rs

die() {
    echo "$*" >&2
    exit 1
}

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
    command -v micromamba >/dev/null || die "this step needs micromamba on PATH"
    rm -rf "$prefix"
    micromamba create -q -y -p "$prefix" -c conda-forge "$@"
    echo "$*" >"$prefix/.packages"
}

# need_torch: makes $CI_CACHE/torch, with PyTorch for the CPU and the vendor's torch_npu. That wheel
# asks for PyTorch's own build by name, so its dependencies are not installed.
need_torch() {
    need_conda torch python=3.11 pytorch-cpu=2.10.0 numpy pyyaml pytest pip
    "$CI_CACHE/torch/bin/python" -m pip install -q --root-user-action ignore --no-deps \
        --require-hashes -r .ci/torch-npu.txt
}

# need_pip PACKAGE...: installs Python packages into $CI_CACHE/venv.
need_pip() {
    if [ ! -x "$CI_CACHE/venv/bin/pip" ]; then
        python3 -c 'import ensurepip' 2>/dev/null || need_apt python3-venv
        python3 -m venv "$CI_CACHE/venv"
    fi
    "$CI_CACHE/venv/bin/pip" install -q "$@"
}

# `.ci/run` runs a step up to one of these lines ahead of time, in the background. Before
# `end_of_build`, or anywhere in a step that runs wholly in the background, a step may compile only
# into a folder of its own, or it would block the others.
end_of_install() { [ "${CI_STOP_AFTER:-}" != install ] || exit 0; }
end_of_build() { [ "${CI_STOP_AFTER:-}" != build ] || exit 0; }

# Builds $hccl_rs and the examples. This selection gives the dependencies the same features as
# `cargo test --workspace` does, so nothing is compiled twice.
build_command() { cargo build -q --locked --workspace --bins --examples; }

# install_mock DIR ARGUMENT...: what `mock/install --debug` does, with nothing compiled again.
install_mock() {
    build_command
    "$target_dir/debug/hccl-mock-install" "$@"
}

# Many tests wait out a deadline, so one more runs at a time than there are CPUs.
overlap_tests() { export RUST_TEST_THREADS=${RUST_TEST_THREADS:-$(($(nproc) + 1))}; }

# test_program SOURCE: builds, and prints the path of the test program whose main file is SOURCE. It
# needs jq.
test_program() {
    cargo test -q --locked --workspace --no-run --message-format json-render-diagnostics |
        jq -r --arg source "/$1" 'select(.executable and (.target.src_path | endswith($source))).executable' |
        grep . || die "cargo built no test program from $1"
}

# expect_output STATUS PATTERN COMMAND...: it exits with STATUS, and its output matches.
expect_output() {
    local wanted=$1 pattern=$2 status=0 output
    shift 2
    output=$(timeout 400 "$@" 2>&1) || status=$?
    [[ $status = "$wanted" && $output =~ $pattern ]] ||
        die "$*: expected exit $wanted and /$pattern/, got exit $status: $output"
}
