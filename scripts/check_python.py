"""A build hook that refuses an old Python at once.

An old pip reads `requires-python` last, after minutes of searching and compiling the dependencies.
"""

import platform
import sys

from hatchling.metadata.plugin.interface import MetadataHookInterface
from packaging.specifiers import SpecifierSet


class PythonVersionCheck(MetadataHookInterface):
    def update(self, metadata):
        version = platform.python_version()
        for specifier in SpecifierSet(metadata["requires-python"]):
            if specifier.operator == ">=" and version not in specifier:
                sys.exit(f"catsieve requires Python {specifier.version}, not {version}; run `make install`")
