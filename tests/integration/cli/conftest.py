import pytest

from tests.support.cli import Cli


@pytest.fixture
def gpulease(scene, tmp_path):
    return Cli(scene, tmp_path)


@pytest.fixture
def member(scene, tmp_path):
    """A user with the edit role in the scene's namespace, and no other rights."""
    return Cli(scene, tmp_path, "edit")
