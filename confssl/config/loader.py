"""Loads a built-in name, a TOML file or a dictionary as a matrix, with data sets, sweeps and defaults resolved."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from glob import escape
from pathlib import Path, PurePosixPath
from typing import Annotated, Any

from pydantic import Field
lazy from fsspec.core import url_to_fs
lazy from fsspec.utils import infer_compression

from confssl.config.built_in import DEFAULT_DATA_DIRECTORY, find_built_in_matrix, load_built_in_datasets, read_toml
from confssl.config.dataset import DatasetConfig
from confssl.config.schema import ConfigModel, EstimatorConfig, StudySpec
from confssl.config.user_code import UserModules, import_object
from confssl.core import registry
from confssl.core.errors import InputError, suggest_choice
from confssl.core.protocols import BLOCKSIZE

PathLike = str | os.PathLike[str]
MatrixLike = PathLike | Mapping[str, Any]
type DatasetConfigs = dict[str, DatasetConfig]


class MatrixSettings(ConfigModel):
    """The top-level keys that belong to no study."""

    seed: Annotated[int, Field(ge=0, strict=True)] = 0
    timeout: Annotated[float, Field(gt=0, strict=True)] | None = None
    blocksize: Annotated[int, Field(ge=1, strict=True)] = BLOCKSIZE
    datasets: dict[str, DatasetConfig] = Field(default_factory=dict)
    estimators: dict[str, EstimatorConfig] = Field(default_factory=dict)


@dataclass(frozen=True)
class Matrix:
    name: str
    settings: MatrixSettings
    """Its `datasets` are only those that a study uses."""
    studies: list[tuple[Any, Any]]
    """Each `Study`, with its `StudySpec`."""
    data_directories: list[PathLike]
    """The search path for data files."""
    is_built_in: bool
    user_modules: UserModules
    """The context in which the user's code must be imported."""
    related_datasets: DatasetConfigs = field(default_factory=dict)

    @property
    def all_datasets(self) -> DatasetConfigs:
        """Every data set that is read, including the related ones."""
        used = self.settings.datasets
        return used | {name: config for name, config in self.related_datasets.items() if name not in used}

    def to_dict(self) -> dict[str, Any]:
        """Return the matrix as JSON-compatible data, with every default filled in."""
        specs = {study.name: spec.model_dump(mode="json") for study, spec in self.studies}
        settings = self.settings.model_copy(update={"datasets": self.all_datasets})
        return settings.model_dump(mode="json", by_alias=True) | dict.fromkeys(registry.list_names("study")) | specs


def is_matrix(source: MatrixLike) -> bool:
    """Return whether `source` is a matrix, as opposed to a data file."""
    return isinstance(source, Mapping) or bool(find_built_in_matrix(source)) or Path(source).suffix.lower() == ".toml"


def load_matrix(
    source: MatrixLike, data: PathLike | None = None, only: Sequence[str] = (), repeats: int | None = None
) -> Matrix:
    """Validate a matrix, restricted to the data sets in `only`. `repeats` overrides that key of every study."""
    built_in_path = find_built_in_matrix(source)
    if isinstance(source, Mapping):
        origin, name, directory, content = "matrix", "matrix", Path.cwd(), dict(source)
    else:
        path = built_in_path or Path(source).expanduser()
        origin, name, directory, content = str(source), path.stem, path.absolute().parent, read_toml(path)
    directories = [*([] if built_in_path else [directory]), DEFAULT_DATA_DIRECTORY if data is None else data]
    study_tables = {key: content.pop(key) for key in list(content) if key not in MatrixSettings.model_fields}
    settings = MatrixSettings.parse(content, origin)
    sweeps = {key: estimator.expand_sweep(key) for key, estimator in settings.estimators.items()}
    estimators = {key: estimator for sweep in sweeps.values() for key, estimator in sweep.items()}
    with UserModules(directory) as user_modules:
        studies = [_load_study(origin, key, table) for key, table in study_tables.items() if table is not None]
    _validate_names(origin, [study.name for study, _ in studies], list(sweeps))

    resolver = DatasetResolver(origin, load_built_in_datasets() | settings.datasets, directories)
    expansions = resolver.expand_studies(studies)
    datasets = {key: config for expansion in expansions.values() for key, config in expansion.items()}
    for key in only:
        if key not in (*datasets, *expansions):
            raise InputError(f"--only: {origin} has no data set {key!r}. {suggest_choice(key, datasets)}")
    selected = dict.fromkeys(member for key in only or datasets for member in expansions.get(key, [key]))
    resolved_studies = []
    for study, spec in studies:
        models, against = (
            [model for key in keys for model in sweeps.get(key, [key])] for keys in (spec.models, spec.against)
        )
        overrides = {
            "datasets": [member for key in spec.datasets for member in expansions[key] if member in selected],
            "repeats": spec.repeats if repeats is None else repeats,
            "models": [*models, *against],
            "against": against,
            "estimators": estimators,
        }
        if overrides["datasets"]:
            resolved_studies.append((study, study.Spec.parse(spec.model_dump() | overrides, origin, study.name)))
    resolver.known |= datasets
    used, related = resolver.resolve_related({key: datasets[key] for key in selected})
    settings = settings.model_copy(update={"datasets": used, "estimators": estimators})
    return Matrix(name, settings, resolved_studies, directories, bool(built_in_path), user_modules, related)


def _load_study(origin: str, key: str, table: object) -> tuple[Any, StudySpec]:
    reserved = [*MatrixSettings.model_fields, *registry.list_names("study")]
    if key not in reserved and "." not in key:
        raise InputError(f"{origin}: unknown key {key!r}. {suggest_choice(key, reserved)}")
    study_class = import_object(registry.get_import_path("study", key))
    if not (isinstance(study_class, type) and issubclass(getattr(study_class, "Spec", object), StudySpec)):
        raise InputError(f"study {key}: expected a subclass of confssl.Study, not {study_class!r}.")
    study = study_class()
    if study.name != key and study.name in reserved:
        raise InputError(f"{origin}: the name of {key}, {study.name!r}, is reserved. Rename the study.")
    if isinstance(table, Mapping) and "estimators" in table:
        raise InputError(f"{origin}: {key}: estimators are defined at the top level, as [estimators.NAME].")
    return study, study.Spec.parse(table, origin, key)


def _validate_names(origin: str, studies: Sequence[str], estimators: Sequence[str]) -> None:
    if not studies:
        choices = " or ".join(f"[{key}]" for key in registry.list_names("study"))
        raise InputError(f'{origin}: nothing to run. Add {choices}, with datasets = ["..."].')
    if len(set(studies)) < len(studies):
        raise InputError(f"{origin}: two studies have the same name, in {studies}. Give each class a unique name.")
    if clashes := {name for study in studies for name in registry.list_names(f"{study} model")} & set(estimators):
        raise InputError(f"{origin}: estimators: {clashes.pop()!r} is the name of a built-in model. Choose another.")


@dataclass
class DatasetResolver:
    """Resolves data set names to configurations. One with `each` expands to a configuration per matching file."""

    origin: str
    known: DatasetConfigs
    directories: Sequence[PathLike]

    def expand_studies(self, studies: Sequence[tuple[Any, StudySpec]]) -> dict[str, DatasetConfigs]:
        """Return the expansion of every name that a study lists."""
        expansions: dict[str, DatasetConfigs] = {}
        for study, spec in studies:
            for name in (name for name in spec.datasets if name not in expansions):
                expansion = self.expand(name, f"{study.name}.datasets")
                if clashes := expansion.keys() & {key for other in expansions.values() for key in other}:
                    raise InputError(
                        f"{self.origin}: datasets.{name}: there already is a data set {clashes.pop()!r}. Rename one."
                    )
                expansions[name] = expansion
        return expansions

    def resolve_related(self, used: DatasetConfigs) -> tuple[DatasetConfigs, DatasetConfigs]:
        """Return `used` with each `related` list expanded, and the directly related data sets."""
        resolved: DatasetConfigs = {}
        all_related: DatasetConfigs = {}
        for name, config in used.items():
            key = f"datasets.{name}.related"
            related = {
                member: other.model_copy(update={"related": ()})
                for listed in config.related
                for member, other in self.expand(listed, key).items()
            }
            if name in related:
                raise InputError(
                    f"{self.origin}: {key}: {name!r} would learn from itself, and so from its test rows. Remove it."
                )
            existing = used | all_related
            if clashes := [
                other for other in related if other in existing and existing[other].path != related[other].path
            ]:
                raise InputError(f"{self.origin}: {key}: two data sets are named {clashes[0]!r}. Rename one.")
            resolved[name] = config.model_copy(update={"related": tuple(related)}) if related else config
            all_related |= related
        return resolved, all_related

    def expand(self, name: str, key: str) -> DatasetConfigs:
        """Return the data sets that `name` stands for. Files come from the first directory that has a match."""
        if name not in self.known:
            raise InputError(f"{self.origin}: {key}: unknown data set {name!r}. {suggest_choice(name, self.known)}")
        if not (pattern := (template := self.known[name]).each):
            return {name: template}
        location, configs = f"{self.origin}: datasets.{name}", dict[str, DatasetConfig]()
        keys = {key: getattr(template, key) for key in template.model_fields_set - {"each"}}
        is_absolute = "://" in pattern or Path(pattern).expanduser().is_absolute()
        for directory in [""] if is_absolute else map(str, self.directories):
            for path in _find_matches(directory, pattern):
                if (stem := get_file_stem(path)) in configs:
                    raise InputError(
                        f"{location}: {configs[stem].path} and {path} would both be named {stem!r}. Rename one."
                    )
                configs[stem] = DatasetConfig.parse(keys | {"path": path}, location)
            if configs:
                return configs
        raise InputError(f"{location}: no file matches {pattern!r} in {' or '.join(map(str, self.directories))}.")


def get_file_stem(path: str) -> str:
    """Return a file's name without its format and compression suffixes."""
    name = PurePosixPath(path)
    return (name.with_suffix("") if infer_compression(path) else name).stem


def _find_matches(directory: str, pattern: str) -> list[str]:
    """Return the sorted matches, relative to `directory` if given, without hidden files and Excel's lock files."""
    try:
        filesystem, root = url_to_fs(directory or pattern)
        paths = filesystem.glob(f"{escape(root.rstrip('/'))}/{pattern}" if directory else root)
    except (ImportError, ValueError, OSError) as error:
        raise InputError(f"{directory or pattern}: {error}") from error
    paths = [path for path in sorted(paths) if not PurePosixPath(path).name.startswith((".", "~$"))]
    if directory:
        return [os.path.relpath(path, root).replace(os.sep, "/") for path in paths]
    return [filesystem.unstrip_protocol(path) for path in paths] if "://" in pattern else paths
