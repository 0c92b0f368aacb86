"""Files that a wheel carries inside this package, and that a checkout keeps at its top."""

from pathlib import Path


def bundled(relative: str) -> Path:
    package = Path(__file__).parent
    in_wheel = package / "files" / relative
    return in_wheel if in_wheel.exists() else package.parents[1] / relative
