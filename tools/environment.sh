# shellcheck shell=bash
# Sourced by the scripts that make a virtual environment under the target directory.

fail() { echo "$0: $1" >&2 && exit 1; }

# Installs packages into $folder. uv takes its index from UV_DEFAULT_INDEX, and does not read pip's settings.
# With its cache on the same file system it copies no file.
install_packages() {
    UV_SYSTEM_CERTS=1 UV_HTTP_TIMEOUT=${UV_HTTP_TIMEOUT:-180} \
        "$folder/bin/uv" pip install --quiet --python "$folder/bin/python" --cache-dir "$folder/downloads" "$@" >&2 ||
        fail "cannot install the packages"
}

# Makes the environment $1 and has the function $2 fill it, unless the files after those are as they were the last time.
# Prints the path of its python.
make_environment() {
    local folder wanted
    folder=$(tools/target-dir)/$1
    wanted=$(cat "${@:3}" | cksum)
    if [[ $(cat "$folder/installed" 2>/dev/null) != "$wanted" ]]; then
        python3 -m venv --clear "$folder" || fail "cannot make a virtual environment; install python3-venv"
        "$folder/bin/python" -m pip install --quiet --disable-pip-version-check uv==0.14.0 >&2 || fail "cannot install uv"
        "$2"
        rm -rf "$folder/downloads"
        echo "$wanted" >"$folder/installed"
    fi
    echo "$folder/bin/python"
}
