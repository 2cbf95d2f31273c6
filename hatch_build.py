"""Bundles the report's Vega-Lite script into the wheel, which saves the first report a second or two."""

import sys
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class VegaHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        # A build without isolation may lack these. The first report then bundles the script.
        if not (find_spec("vl_convert") and find_spec("platformdirs")):
            return
        sys.path.insert(0, self.root)
        script = import_module("confssl.report.charts").write_packaged_script()
        build_data["artifacts"].append(f"/confssl/report/{script.name}")
