"""Builds the kernels into the wheel. An editable install leaves them to be compiled when needed."""

import sys
import tomllib
from pathlib import Path

from hatchling.build import *  # noqa: F403  (this module is the build backend)
from hatchling.builders.hooks.plugin.interface import BuildHookInterface

PREBUILT_DIRECTORY = "streamscale/jit/prebuilt"


def get_requires_for_build_wheel(config_settings=None):
    """Return the runtime dependencies, since the build runs sample jobs to compile the kernels.

    Declaring them as the hook's dependencies would slow editable installs too.
    """
    project = tomllib.loads(Path("pyproject.toml").read_text("utf-8"))["project"]
    return [*project["dependencies"], "scipy"]


class KernelsHook(BuildHookInterface):
    """Adds the compiled kernels to a wheel, and makes it specific to the platform."""

    def initialize(self, version, build_data):
        if version == "editable":
            return
        sys.path.insert(0, self.root)
        from streamscale.cli.compiling import compile_for_wheel
        from streamscale.jit.cache import get_numba_version

        for file in compile_for_wheel():
            build_data["force_include"][str(file.resolve())] = f"{PREBUILT_DIRECTORY}/{file.name}"
        # The machine code calls numba's private helpers, whose ABI any release may change.
        build_data["dependencies"].append(f"numba=={get_numba_version()}")
        build_data |= {"pure_python": False, "infer_tag": True}
