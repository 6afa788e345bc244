"""What the spec of every task has: a version, and a place in a bundle."""

from typing import Any, ClassVar, Self

from pydantic import ValidationError

from pointmill.config.settings import Settings
from pointmill.config.training import Int8
from pointmill.errors import ModelError
from pointmill.runtime.bundle import MANIFEST, Bundle, first_fault


class Spec(Settings):
    """What a bundle stores about a task's preprocessing. Each task extends it."""

    TASK: ClassVar[str]

    format_version: int
    int8: Int8 | None = None

    @classmethod
    def of(cls, bundle: Bundle) -> Self:
        """Read a bundle's spec, refusing that of another task or a newer version."""
        manifest, path = bundle.manifest, bundle.folder / MANIFEST
        version, ours = manifest.spec.get("format_version"), cls.model_fields["format_version"]
        if manifest.task != cls.TASK or (isinstance(version, int) and version > ours.default):
            raise ModelError(
                f"{path}: this pointmill does not know version {version} of the task "
                f"{manifest.task!r}. Upgrade pointmill."
            )
        try:
            return cls.model_validate(manifest.spec)
        except ValidationError as error:
            raise bundle.damaged(f"spec.{first_fault(error)}") from None

    def description(self) -> dict[str, Any]:
        """The settings that `pointmill inspect` shows."""
        return self.model_dump(mode="json", exclude={"format_version", "units", "int8"})
