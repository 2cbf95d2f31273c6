"""The matrices and data set configurations that ship with confssl."""

import tomllib
from functools import cache
from pathlib import Path
from typing import Any

from confssl.config.dataset import DatasetConfig
from confssl.core.errors import InputError

DEFAULT_DATA_DIRECTORY = "data"
_PACKAGE_DIRECTORY = Path(__file__).parent


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        names = ", ".join(map(repr, list_built_in_matrices()))
        raise InputError(f"{path}: {error.strerror}. Give a TOML file, or one of {names}.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: this is not UTF-8 text. Save it as UTF-8, as TOML requires.") from error
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path}: not valid TOML: {error}.") from error


def list_built_in_matrices() -> dict[str, Path]:
    return {path.stem: path for path in sorted(_PACKAGE_DIRECTORY.glob("matrices/*.toml"))}


def find_built_in_matrix(name: object) -> Path | None:
    """Return the file of the built-in matrix `name`, or None."""
    return list_built_in_matrices().get(name) if isinstance(name, str) else None


def list_matrix_datasets(matrix_path: Path) -> list[str]:
    """Return the names of the data sets in a built-in matrix's studies."""
    studies = [table for table in read_toml(matrix_path).values() if isinstance(table, dict)]
    return list(dict.fromkeys(name for study in studies for name in study.get("datasets", ())))


@cache
def load_built_in_datasets() -> dict[str, DatasetConfig]:
    # A wheel has the directory inside this package, and a checkout at its root.
    candidates = (_PACKAGE_DIRECTORY / "datasets", _PACKAGE_DIRECTORY.parents[1] / "datasets")
    directory = next(path for path in candidates if path.is_dir())
    return {path.stem: DatasetConfig.parse(read_toml(path), path.name) for path in sorted(directory.glob("*.toml"))}
