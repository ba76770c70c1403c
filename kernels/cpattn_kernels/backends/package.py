"""Running the kernels of an optional package."""

from __future__ import annotations

import importlib
import os
import sys
from abc import abstractmethod
from importlib import metadata
from typing import Any

from packaging.specifiers import SpecifierSet

from ..kernel import Backend, Request


class Package:
    distribution: str
    versions: str
    module_name: str
    disk_cache_switch: str | None = None  # the variable that lets it keep compiled kernels from one job to the next

    @property
    def module(self) -> Any:
        return sys.modules.get(self.module_name) or self._import()

    def _import(self) -> Any:
        if self.disk_cache_switch is not None:
            os.environ.setdefault(self.disk_cache_switch, "1")  # the package reads it when it is imported
        return importlib.import_module(self.module_name)

    def version(self) -> str:
        return f"{self.distribution} {metadata.version(self.distribution)}"

    def missing(self) -> str | None:
        """Why the package cannot be called in this installation, or `None`."""
        try:
            version = metadata.version(self.distribution)
        except metadata.PackageNotFoundError:
            return f"{self.distribution} is not installed"
        if not SpecifierSet(self.versions).contains(version, prereleases=True):
            return f"it needs {self.distribution}{self.versions}, not {version}"
        try:
            self._import()
        except Exception as error:  # a build for another torch fails in many ways
            return f"{self.module_name} failed to import: {error}"
        return None


class FromPackage(Package, Backend):
    @abstractmethod
    def misfit(self, request: Request) -> str | None:
        """Why it could not serve `request` even if it were installed, features aside."""

    def refusal(self, request: Request) -> str | None:
        return self.misfit(request) or self.missing()
