# shellcheck shell=bash
# Sourced by the scripts that build with all features: installs what that needs, or says what to install.

fail() { echo "$0: $1" >&2 && exit 1; }

# Installs the packages after $1, unless the shell test $1 passes. Debian and Ubuntu must both know their names.
need_packages() {
    eval "$1" >/dev/null 2>&1 && return
    local as_root=()
    ((EUID == 0)) || as_root=(sudo)
    { "${as_root[@]}" apt-get update -qq && "${as_root[@]}" apt-get install -qq -y --no-install-recommends "${@:2}"; } ||
        fail "cannot install ${*:2}; install it by hand"
}

# rustup's installer changes PATH only for later shells.
command -v cargo >/dev/null || PATH=${CARGO_HOME:-$HOME/.cargo}/bin:$PATH
command -v cargo >/dev/null || fail "cargo was not found; install Rust from https://rustup.rs"
command -v cc >/dev/null || fail "cc was not found; install a C compiler, such as gcc"
need_packages "command -v g++" g++
need_packages "python3 -c 'import ensurepip'" python3-venv
need_packages "python3 -m pip --version" python3-pip
# shellcheck disable=SC2016
need_packages '[[ -n ${LIBCLANG_PATH-} ]] || compgen -G "/usr/lib*/libclang.so*" || compgen -G "/usr/lib/*/lib/libclang.so*"' libclang-dev
need_packages "command -v cmake && command -v make" cmake make
