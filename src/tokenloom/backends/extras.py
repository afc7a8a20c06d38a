"""Optional libraries: whether they are there, in a version that we know to work."""

from importlib import metadata

from packaging.requirements import Requirement

from tokenloom.errors import SetupError


def require_extra(extra: str, purpose: str) -> None:
    """Raises unless all that pyproject.toml lists for this extra is installed."""
    install = f"install tokenloom[{extra}], with pip install '.[{extra}]' in its source folder"
    for requirement in _requirements_of(extra):
        try:
            version = metadata.version(requirement.name)
        except metadata.PackageNotFoundError:
            raise SetupError(f"{purpose} needs {requirement.name}: {install}") from None
        if not requirement.specifier.contains(version, prereleases=True):
            raise SetupError(f"{purpose} needs {requirement.name}{requirement.specifier}, not {version}: {install}")


def _requirements_of(extra: str) -> list[Requirement]:
    return [
        requirement
        for requirement in map(Requirement, metadata.requires("tokenloom") or ())
        if requirement.marker is not None
        and requirement.marker.evaluate({"extra": extra})
        and not requirement.marker.evaluate({"extra": ""})
    ]
