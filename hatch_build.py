"""Compiles the simulator with mypyc. Where there is no C compiler, the package installs without, and runs slower."""

import runpy
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent
PACKAGES = ROOT / "tensorcast"
_LAYOUT = runpy.run_path(str(PACKAGES / "tensor_cast/simulation/compiled.py"))
SOURCES, FOLDER = _LAYOUT["SOURCES"], _LAYOUT["FOLDER"]


def compile_simulator():
    from mypyc.build import mypycify
    from setuptools import setup

    # Other modules are not read: only calls between these are compiled, and the rest stay Python's.
    flags = ["--config-file=", "--follow-imports=skip", "--ignore-missing-imports", "--no-site-packages"]
    modules = mypycify(
        [*flags, *map(str, SOURCES)], group_name="tensor_cast.simulation.native", opt_level="2", debug_level="0"
    )
    for module in modules:
        # Fused multiply-adds would round otherwise than Python does, and a seed would give another run.
        module.extra_compile_args.append("-ffp-contract=off")
    setup(name="simulator", ext_modules=modules, script_args=["--quiet", "build_ext", "--build-lib", "lib"])
    shutil.rmtree(FOLDER.parent, ignore_errors=True)
    shutil.copytree("lib/tensor_cast/simulation", FOLDER)


def build():
    """True if there is a build of today's sources. mypyc and setuptools exit on errors, so they get a process."""
    if (FOLDER / f"native__mypyc{sysconfig.get_config_var('EXT_SUFFIX')}").exists():
        return True
    with tempfile.TemporaryDirectory() as folder:
        code = f"import runpy; runpy.run_path({str(ROOT / 'hatch_build.py')!r})['compile_simulator']()"
        failed = subprocess.run([sys.executable, "-c", code], cwd=folder).returncode
    if failed:
        print("The simulator was not compiled. It gives the same results, several times more slowly.", file=sys.stderr)
    return not failed


def get_build_hook():
    from hatchling.builders.hooks.plugin.interface import BuildHookInterface

    class Hook(BuildHookInterface):
        def initialize(self, version, build_data):
            if build() and version != "editable":
                build_data.update(pure_python=False, infer_tag=True)
                build_data["force_include"][str(FOLDER)] = str(FOLDER.relative_to(PACKAGES))

    return Hook


if __name__ == "__main__":
    build()
