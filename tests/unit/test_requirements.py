"""The image's pins. `make e2e` builds the image from them, which also checks that they are complete."""

import tomllib

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tools.pin_requirements import REQUIREMENTS, ROOT


def test_every_dependency_is_pinned_to_a_version_that_the_project_allows():
    pinned = dict(line.split("==") for line in REQUIREMENTS.read_text().splitlines()[1:])
    pinned = {canonicalize_name(name): version for name, version in pinned.items()}
    for needed in map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]):
        assert pinned.get(canonicalize_name(needed.name), "0") in needed.specifier, "run `make requirements`"
