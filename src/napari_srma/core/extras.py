"""Optional dependencies, grouped as in `optional-dependencies` of pyproject.toml."""

from importlib.util import find_spec

from napari_srma.core.errors import InputError

_PACKAGES_BY_EXTRA = {
    "cluster": ("distributed", "cryptography"),
    "macenko": ("torchstain",),
    "multi-gpu": ("accelerate",),
}


def require_extra(extra: str, feature: str) -> None:
    """Raise an `InputError` that starts with `feature` unless `extra` is installed."""
    missing_packages = [name for name in _PACKAGES_BY_EXTRA[extra] if find_spec(name) is None]
    if missing_packages:
        raise InputError(
            f"{feature} needs {' and '.join(missing_packages)}, from the extra '{extra}'. "
            f'In your clone of napari-srma, run: pip install ".[{extra}]"'
        )
