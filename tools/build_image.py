"""Build the Dockerfile: with Docker where its engine answers, otherwise with buildah."""

import shutil
import ssl
import subprocess
from collections.abc import Sequence
from pathlib import Path

import click

from gpulease_sandbox.programs import cache_dir, say_on_stderr

ROOT = Path(__file__).parent.parent
DEBIAN_BASE = "localhost/gpulease-base:bookworm"

_DEBIAN_PACKAGES = "ca-certificates,libstdc++6,python3,python3-venv"


def run(*command: str | Path) -> None:
    if status := subprocess.run(command).returncode:
        raise click.ClickException(f"{command[0]} ended with status {status}; its output above says why")


def docker_answers() -> bool:
    """The client is often installed without an engine."""
    return bool(shutil.which("docker")) and subprocess.run(["docker", "info"], capture_output=True).returncode == 0


def build_with_docker(tag: str, base: str | None = None) -> None:
    run("docker", "build", "--tag", tag, *_base_option(base), ROOT)


def build_with_buildah(tag: str, base: str | None, buildah: Sequence[str] = ("buildah",)) -> None:
    # chroot isolation also works inside a container. pip trusts what this machine trusts, as a proxy may require.
    options = ["--layers", "--isolation=chroot", "--format=docker"]
    if authorities := ssl.get_default_verify_paths().cafile:
        options.append(f"--volume={authorities}:/etc/ssl/certs/ca-certificates.crt:ro")
    run(*buildah, "build", *options, "--tag", tag, *_base_option(base), ROOT)


def debian_base(buildah: Sequence[str] = ("buildah",)) -> str:
    """Make a base image from Debian's packages, which needs no container registry, and return its name."""
    if subprocess.run([*buildah, "inspect", "--type=image", DEBIAN_BASE], capture_output=True).returncode:
        container = subprocess.check_output([*buildah, "from", "scratch"], text=True).strip()
        run(*buildah, "add", "--quiet", container, _debian_files(), "/")
        run(*buildah, "commit", "--quiet", "--rm", "--format=docker", container, DEBIAN_BASE)
    return DEBIAN_BASE


def _debian_files() -> Path:
    archive = cache_dir() / "e2e" / "base-bookworm.tar"
    if not archive.exists():
        say_on_stderr(f"Making a Debian base image in {archive} (once; delete it for a newer one)")
        archive.parent.mkdir(parents=True, exist_ok=True)
        partial = archive.with_name("base.partial.tar")
        run("mmdebstrap", "--variant=essential", f"--include={_DEBIAN_PACKAGES}", "bookworm", partial)
        partial.replace(archive)
    return archive


def _base_option(base: str | None) -> list[str]:
    return [f"--build-arg=BASE={base}"] if base else []


@click.command()
@click.argument("tag")
@click.option("--base", help="The base image. Default: the Dockerfile's; with buildah and mmdebstrap, a local Debian.")
def command(tag: str, base: str | None) -> None:
    """Build the gpulease image and name it TAG."""
    if docker_answers():
        build_with_docker(tag, base)
        click.echo(f"Built {tag}. Push it with: docker push {tag}")
    elif shutil.which("buildah"):
        build_with_buildah(tag, base or (debian_base() if shutil.which("mmdebstrap") else None))
        click.echo(f"Built {tag}. Push it with: buildah push {tag}")
    else:
        raise click.ClickException("no Docker engine answers and buildah is missing; start Docker or install buildah")


if __name__ == "__main__":
    command()
