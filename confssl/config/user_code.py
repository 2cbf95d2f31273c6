"""The code that results depend on: its fingerprints, and the snapshot of the user's modules that a run imports."""

import hashlib
import shutil
import sys
import weakref
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from importlib import import_module, invalidate_caches
from importlib.machinery import PathFinder
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from itertools import product
from modulefinder import ModuleFinder
from pathlib import Path
from tempfile import mkdtemp
from types import ModuleType
from typing import Any, ClassVar, Self
from uuid import uuid4

from confssl.core.cells import compute_digest
from confssl.core.errors import InputError

_NUMERICAL_LIBRARIES = ("numpy", "scipy", "pandas", "lightgbm", "numba", "scikit-learn")
_VERSIONED_MODULES = {*sys.stdlib_module_names, *_NUMERICAL_LIBRARIES, "sklearn", "confssl", "__main__"}
"""The top-level modules whose code is never hashed as the user's."""
_PRESENTATION_PACKAGES = {"cli", "dashboard", "report"}
_SITE_DIRECTORIES = {"site-packages", "dist-packages"}
_MAX_PATH_DEPTH = 4
_MODULE_TEMPLATE = """\
__file__ = __loader__.path = {path!r}
globals().get("__path__", []).append({directory!r})
exec(compile({source!r}, __file__, "exec", dont_inherit=True))
"""
"""A module's copy keeps the original `__file__`, so that the data files beside it are still found."""
_ACTIVE_MODULES: ContextVar[UserModules | None] = ContextVar("user_modules", default=None)


@dataclass(frozen=True)
class ModuleSource:
    """A module's path on the client, and its content when the run started."""

    path: str
    source: bytes


class ModuleSnapshot:
    """Within this context, `import` loads copies of `modules`. On exit, the process's own modules are restored."""

    active: ClassVar[list[ModuleSnapshot]] = []
    """The snapshots that this process has entered, oldest first."""

    def __init__(self, token: str, directory: Path, modules: Mapping[str, ModuleSource]) -> None:
        self.token, self.directory = token, directory
        self.modules: dict[str, ModuleSource] = {}
        self._copy_directory = mkdtemp(prefix="confssl-code-")
        weakref.finalize(self, shutil.rmtree, self._copy_directory, ignore_errors=True)
        self._fallback_paths = [str(directory)]
        self._inactive_modules: dict[str, ModuleType] = {}
        self._write_copies(modules)

    def __enter__(self) -> Self:
        self._swap_loaded_modules()
        sys.path[:] = [self._copy_directory, *sys.path, *self._fallback_paths]
        self.active.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        self.active.remove(self)
        self._swap_loaded_modules()
        removed = [self._copy_directory, *self._fallback_paths]
        for index in reversed(range(len(sys.path))):
            if sys.path[index] in removed:
                removed.remove(sys.path.pop(index))

    def is_shadowed(self) -> bool:
        """Return whether a snapshot that was entered later has other code under one of this one's module names."""
        return any(
            name in self.modules and module.source != self.modules[name].source
            for snapshot in self.active[self.active.index(self) + 1 :]
            for name, module in snapshot.modules.items()
        )

    def _write_copies(self, modules: Mapping[str, ModuleSource]) -> None:
        for name in modules.keys() - self.modules:
            module = self.modules[name] = modules[name]
            original, base = Path(module.path), Path(self._copy_directory, *name.split("."))
            copy = base / original.name if original.stem == "__init__" else base.with_suffix(".py")
            copy.parent.mkdir(parents=True, exist_ok=True)
            text = _MODULE_TEMPLATE.format(path=module.path, directory=str(original.parent), source=module.source)
            copy.write_text(text, encoding="utf-8")
        invalidate_caches()

    def _swap_loaded_modules(self) -> None:
        loaded = _unload_modules(_include_parents(self.modules))
        sys.modules.update(self._inactive_modules)
        self._inactive_modules = loaded


class UserModules(ModuleSnapshot):
    """The client's snapshot for one run. It grows as the matrix names modules, which `directory` provides first."""

    def __init__(self, directory: Path) -> None:
        super().__init__(uuid4().hex, directory, {})
        self.packages: dict[str, str] = {}
        """The digest of each installed or compiled package that the user's modules import. These are not copied."""
        self._fingerprints: dict[str, tuple[str, bool]] = {}

    def __enter__(self) -> Self:
        self._context_token = _ACTIVE_MODULES.set(self)
        return super().__enter__()

    def __exit__(self, *error: object) -> None:
        super().__exit__(*error)
        _ACTIVE_MODULES.reset(self._context_token)

    def register_module(self, name: str) -> tuple[str, bool]:
        """Import a module, and return what `add_modules` returns for it."""
        if name not in self._fingerprints:
            self.add_modules([name])
            modules_before, path_before = set(sys.modules), set(sys.path)
            import_module(name)
            # Only running the module reveals the imports whose names or directories it computes.
            self._fallback_paths += [entry for entry in sys.path if entry not in path_before]
            imported = [other for other in set(sys.modules) - modules_before if _is_user_module(other)]
            self._fingerprints[name] = self.add_modules([name, *imported], already_loaded=imported)
        return self._fingerprints[name]

    def add_modules(self, names: Iterable[str], already_loaded: Collection[str] = ()) -> tuple[str, bool]:
        """Copy these modules and those that they import, without running them.

        Return a digest of their code and of the files that they name, and whether they import modules dynamically.
        """
        finder = _UserModuleFinder(self.directory, self.modules)
        modules = finder.find_sources(names)
        new_names = _include_parents(modules) - _include_parents([*self.modules, *already_loaded])
        self._inactive_modules |= _unload_modules(new_names)
        self._write_copies(modules)
        packages = {name: self.packages.get(name) or hash_package(name, self.directory) for name in finder.packages}
        self.packages |= packages
        sources = {name: self.modules[name].source.replace(b"\r\n", b"\n") for name in modules}
        files = {
            name: _hash_named_files(finder.strings[name], Path(module.path).parent, self.directory)
            for name, module in modules.items()
        }
        return compute_digest(sources, packages, files), finder.has_dynamic_import


class _UserModuleFinder(ModuleFinder):
    """Follows imports, also those inside functions, and stops at installed and compiled packages."""

    def __init__(self, directory: Path, copied: Mapping[str, ModuleSource]) -> None:
        super().__init__()
        self._directory, self._copied = directory, copied
        self.packages: set[str] = set()
        self.strings: dict[str, set[str]] = {}
        """The string constants of each module."""
        self.has_dynamic_import = False

    def find_sources(self, names: Iterable[str]) -> dict[str, ModuleSource]:
        pending = list(names)
        while pending:
            with suppress(ImportError, SyntaxError):  # Importing the module will report these.
                self.import_hook(pending.pop())
            for name in self.modules.keys() - self.strings:
                constants = list(_walk_constants(getattr(self.modules[name], "__code__", None)))
                self.strings[name] = {constant for constant in constants if isinstance(constant, str)}
                if any({"import_module", "__import__"} & {*getattr(code, "co_names", ())} for code in constants):
                    self.has_dynamic_import = True
                    pending += _select_module_names(self.strings[name], self._directory)
        paths = {name: path for name, module in self.modules.items() if (path := getattr(module, "__file__", None))}
        self.packages |= {name.partition(".")[0] for name, path in paths.items() if not path.endswith(".py")}
        return {
            name: self._copied.get(name) or ModuleSource(path, Path(path).read_bytes())
            for name, path in paths.items()
            if name.partition(".")[0] not in self.packages
        }

    def find_module(self, name: str, path: str | None, parent: Any = None) -> Any:
        if path is not None:
            return super().find_module(name, path, parent)
        if name in _VERSIONED_MODULES:
            raise ImportError(name)
        if copied := self._copied.get(name):
            location = Path(copied.path).parent if copied.path.endswith("__init__.py") else Path(copied.path)
            return super().find_module(name, [str(location.parent)])  # type: ignore[arg-type]
        locations = _locate_module(name, self._directory)
        if any(map(_is_installed, locations)):
            self.packages.add(name)
            raise ImportError(name)
        return super().find_module(name, [str(location.parent) for location in locations])  # type: ignore[arg-type]


def import_object(path: str) -> Any:
    """Return the object at a dotted import path. Raise InputError if it cannot be imported."""
    module, _, name = path.rpartition(".")
    try:
        if (user_modules := _ACTIVE_MODULES.get()) and not _is_versioned(module):
            user_modules.register_module(module)
        return getattr(import_module(module), name)
    except (ImportError, AttributeError) as error:
        raise InputError(f"{path}: {error}. Install it, or put its module beside the matrix file.") from error
    except Exception as error:
        raise InputError(f"{path}: importing it raised {type(error).__name__}: {error}.") from error


def compute_code_fingerprint(paths: Iterable[str], strings: Collection[str] = ()) -> str:
    """Return a digest of the user's code behind the import `paths`, and of the files that any of `strings` names."""
    if not (user_modules := _ACTIVE_MODULES.get()):
        return ""
    names, directory = sorted({path.rpartition(".")[0] for path in paths}), user_modules.directory
    # A class in a script or notebook has no reliable source file, so its cells are never reused.
    run_token = user_modules.token if "__main__" in names else None
    fingerprints = [user_modules.register_module(name) for name in names if not _is_versioned(name)]
    if any(has_dynamic_import for _, has_dynamic_import in fingerprints):
        fingerprints.append(user_modules.add_modules(_select_module_names(strings, directory)))
    return compute_digest(fingerprints, run_token, _hash_named_files(strings, directory))


@cache
def get_code_versions() -> dict[str, str]:
    """Return what must be equal on the client and on every worker: a digest of confssl, and library versions."""
    root = Path(__file__).parents[1]
    paths = (path for path in root.rglob("*.py") if not _PRESENTATION_PACKAGES & {*path.relative_to(root).parts})
    return {"confssl code": _hash_files(root, paths)} | {
        name: get_installed_version(name) for name in _NUMERICAL_LIBRARIES
    }


def get_installed_version(distribution: str) -> str:
    """Return the version of a distribution, or "absent"."""
    try:
        return version(distribution)
    except PackageNotFoundError:
        return "absent"


def hash_package(name: str, directory: Path | None = None) -> str:
    """Return a digest of a top-level package's code, which distinguishes two builds with the same version."""
    if not (locations := _locate_module(name, directory)):
        return "absent"
    if (root := locations[0]).is_file():
        return _hash_files(root.parent, [root])
    # An installed package's binaries differ between platforms, and its Python files contain its version.
    suffixes = (".py",) if _is_installed(root) else (".py", ".so", ".pyd")
    return _hash_files(root, (path for path in root.rglob("*") if path.suffix in suffixes))


def _hash_files(root: Path, paths: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for path in sorted(paths):
        digest.update(f"\0{path.relative_to(root).as_posix()}\0".encode() + path.read_bytes().replace(b"\r\n", b"\n"))
    return digest.hexdigest()[:20]


def _hash_named_files(strings: Collection[str], *directories: Path) -> list[tuple[str, str]]:
    """Return each string that names a file, with the file's digest.

    Files are looked up in `directories`, the working directory, and the subdirectories that other strings name.
    """
    digests, visited, frontier = set(), set(), {directory.resolve() for directory in (*directories, Path())}
    for _ in range(_MAX_PATH_DEPTH):
        visited |= frontier
        subdirectories = set()
        for directory, string in product(frontier, strings):
            with suppress(OSError, ValueError, RuntimeError):
                if (path := directory / Path(string).expanduser()).is_dir():
                    subdirectories.add(path.resolve())
                elif path.is_file() and path.stat().st_size:
                    with path.open("rb") as file:
                        digests.add((string, hashlib.file_digest(file, "sha256").hexdigest()))
        frontier = subdirectories - visited
    return sorted(digests)


def _locate_module(name: str, directory: Path | None) -> list[Path]:
    """Return the file of a top-level module, or the directories of a package, without importing it."""
    spec = PathFinder.find_spec(name, [str(directory)]) if directory else None
    # As in Python itself, any regular module takes precedence over a directory without __init__.py.
    if not (spec and spec.origin):
        with suppress(ValueError):
            spec = find_spec(name) or spec
    return [Path(path) for path in spec.submodule_search_locations or [spec.origin or ""] if path] if spec else []


def _select_module_names(strings: Iterable[str], directory: Path) -> list[str]:
    dotted_names = (string for string in strings if all(part.isidentifier() for part in string.split(".")))
    return [name for name in dotted_names if PathFinder.find_spec(name.partition(".")[0], [str(directory)])]


def _walk_constants(constant: object) -> Iterator[object]:
    """Yield `constant` and, if it is a code object or a container, all constants nested in it."""
    yield constant
    if isinstance(children := getattr(constant, "co_consts", constant), tuple | frozenset):
        for child in children:
            yield from _walk_constants(child)


def _include_parents(names: Iterable[str]) -> set[str]:
    return {name.rsplit(".", count)[0] for name in names for count in range(name.count(".") + 1)}


def _unload_modules(names: Iterable[str]) -> dict[str, ModuleType]:
    return {name: sys.modules.pop(name) for name in names if name in sys.modules}


def _is_versioned(module: str) -> bool:
    return module.partition(".")[0] in _VERSIONED_MODULES


def _is_installed(path: Path) -> bool:
    return bool(_SITE_DIRECTORIES & {*path.parts})


def _is_user_module(name: str) -> bool:
    path = getattr(sys.modules[name], "__dict__", {}).get("__file__")
    return isinstance(path, str) and not _is_versioned(name) and not _is_installed(Path(path))
