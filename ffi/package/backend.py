"""Builds the wheel: the Python package, its native module and the `spinlane` command.

maturin puts only one of the last two in a wheel. Here one run of cargo makes both, so the engine is compiled once.
`--config-settings build-args=ARGUMENTS` chooses cargo's features, as in `build-args=--all-features`.
"""

import json
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from typing import Any

import hatchling.build
from hatchling.build import build_sdist, get_requires_for_build_editable  # noqa: F401
from hatchling.builders.hooks.plugin.interface import BuildHookInterface

# hatchling gives a hook no settings, and loads its file anew, so cargo's arguments reach it in the environment.
_ARGUMENTS_VARIABLE = "_SPINLANE_BUILD_ARGS"
_MODULE = "spinlane/_native.abi3.so"


def build_wheel(folder: str, settings: dict[str, Any] | None = None, metadata_directory: str | None = None) -> str:
    _pass_on(settings or {})
    return hatchling.build.build_wheel(folder)


def build_editable(folder: str, settings: dict[str, Any] | None = None, metadata_directory: str | None = None) -> str:
    _pass_on(settings or {})
    return hatchling.build.build_editable(folder)


def _pass_on(settings: dict[str, Any]) -> None:
    # A setting that was given several times comes as a list.
    given = settings.get("build-args", [])
    os.environ[_ARGUMENTS_VARIABLE] = given if isinstance(given, str) else " ".join(given)


class _ToolsMissing(SystemExit):
    """The C or C++ part of NIXL's or RDMA's binding could not be built."""


def _compile(arguments: list[str]) -> dict[str, str]:
    """Returns the files that cargo has built, by their names."""
    command = ["cargo", "build", "--release", "--locked", "--color=never", "--message-format=json-render-diagnostics"]
    command += ["-p", "spinlane-cli", "-p", "spinlane-python", *arguments]
    # The module uses the stable ABI, so it need not be built again for each interpreter.
    cargo = subprocess.run(command, env=os.environ | {"PYO3_NO_PYTHON": "1"}, capture_output=True, text=True)
    print(cargo.stderr, end="", file=sys.stderr)
    if re.search("failed to run custom build command for `(nixl-sys|rdma-mummy-sys)", cargo.stderr):
        raise _ToolsMissing("NIXL and RDMA need g++, libclang, cmake and make")
    if cargo.returncode != 0:
        sys.exit("cargo could not build spinlane")
    messages = [json.loads(line) for line in cargo.stdout.splitlines() if line.startswith("{")]
    return {os.path.basename(path): path for message in messages for path in message.get("filenames", [])}


def _build() -> dict[str, str]:
    if not shutil.which("cargo"):
        sys.exit("cargo was not found; install Rust from https://rustup.rs, or install a built wheel of spinlane")
    print("Compiling spinlane, which takes some minutes.", file=sys.stderr)
    if arguments := shlex.split(os.environ.get(_ARGUMENTS_VARIABLE, "")):
        return _compile(arguments)
    try:
        return _compile(["--all-features"])
    except _ToolsMissing as lack:
        # Rust and a linker are enough for one host. The calls that need more then say what this build lacks.
        print(f"{lack}, so spinlane is built without them.", file=sys.stderr)
        return _compile([])


class NativeFiles(BuildHookInterface):
    """Adds the module and the command to the wheel."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        built = _build()
        self._stripped = tempfile.TemporaryDirectory()
        module, command = (self._strip(built[name]) for name in ("lib_native.so", "spinlane"))
        if version == "editable":
            # A process may have the old file mapped, so that one is replaced and not overwritten.
            subprocess.run(["install", module, os.path.join(self.root, "ffi/python", _MODULE)], check=True)
        else:
            build_data["force_include"][module] = _MODULE
        build_data["shared_scripts"][command] = "spinlane"
        build_data["pure_python"] = False
        build_data["tag"] = f"cp310-abi3-linux_{platform.machine()}"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._stripped.cleanup()

    def _strip(self, path: str) -> str:
        stripped = os.path.join(self._stripped.name, os.path.basename(path))
        subprocess.run(["strip", "-o", stripped, path], check=True)
        return stripped
