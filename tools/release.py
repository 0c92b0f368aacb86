"""The steps of a release. The workflow in .github/ only calls them, through make, so each can be run by hand."""

import platform
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

import click
import yaml
from msgspec import Struct

from gpulease_sandbox.programs import DEFAULT_KUBERNETES, fetch_kubernetes
from tools.build_image import ROOT, build_with_buildah, debian_base, run
from tools.krew import write_plugin
from tools.signing import Signer

CHART = ROOT / "charts/gpulease"
ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}


class Release(Struct, frozen=True):
    version: str
    registry: str
    folder: Path
    plain_http: bool

    @property
    def repository(self) -> str:
        return f"{self.registry}/gpulease"

    @property
    def image(self) -> str:
        return f"{self.repository}:{self.version}"

    @property
    def tls_option(self) -> str:
        return f"--tls-verify={not self.plain_http}"


def _helm() -> Path:
    return fetch_kubernetes(DEFAULT_KUBERNETES) / "helm"


@click.group()
@click.option("--tag", required=True, help="The git tag, such as v0.1.0.")
@click.option("--registry", required=True, help="Where the image and the chart go, such as registry.example.com/ml.")
@click.option("--folder", type=click.Path(file_okay=False, path_type=Path), default=ROOT / "dist")
@click.option("--plain-http", is_flag=True, help="For a local registry without TLS.")
@click.pass_context
def command(context: click.Context, tag: str, registry: str, folder: Path, plain_http: bool) -> None:
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    versions = {
        "version in pyproject.toml": tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"],
        **{f"{key} in Chart.yaml": chart[key] for key in ("version", "appVersion")},
    }
    for place, version in versions.items():
        if tag != f"v{version}":
            raise click.ClickException(f"the {place} is {version}, so the tag must be v{version} and not {tag!r}")
    if not registry.strip("/"):
        raise click.ClickException("name a registry, such as REGISTRY=registry.example.com/ml")
    # A GitHub account's name may have capitals, and an image's may not.
    context.obj = Release(tag.removeprefix("v"), registry.strip("/").lower(), folder, plain_http)


@command.command()
@click.option("--downloads", metavar="URL", help="Where the files will be. With it, the krew plugin is built too.")
@click.pass_obj
def dist(release: Release, downloads: str | None) -> None:
    """Build the wheel, and a chart that names the released image."""
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", f"--outdir={release.folder}", ROOT)
    with tempfile.TemporaryDirectory() as folder:
        values = Path(shutil.copytree(CHART, Path(folder, "gpulease")), "values.yaml")
        # As text, which keeps the comments that `helm show values` prints.
        values.write_text(values.read_text().replace("repository: gpulease\n", f"repository: {release.repository}\n"))
        run(_helm(), "package", values.parent, f"--destination={release.folder}")
    if downloads:
        write_plugin(release.folder / f"gpulease-{release.version}-py3-none-any.whl", release.version, downloads)


@command.command()
@click.option("--local-base", is_flag=True, help="Make the base from Debian's packages, and pull nothing.")
@click.pass_obj
def image(release: Release, local_base: bool) -> None:
    """Build the image for this machine's architecture, and push it under a tag that ends in that."""
    tag = f"{release.image}-{ARCHITECTURES[platform.machine()]}"
    build_with_buildah(tag, debian_base() if local_base else None)
    run("buildah", "push", release.tls_option, tag)


@command.command()
@click.option("--arch", type=click.Choice(ARCHITECTURES.values()), multiple=True, default=tuple(ARCHITECTURES.values()))
@click.pass_obj
def publish(release: Release, arch: tuple[str, ...]) -> None:
    """Join the architectures' images under the release's tag, and then push the chart."""
    if not (chart := release.folder / f"gpulease-{release.version}.tgz").exists():
        raise click.ClickException(f"{chart} is missing; run `make dist` first")
    subprocess.run(["buildah", "manifest", "rm", release.image], capture_output=True)  # that of a failed run
    run("buildah", "manifest", "create", release.image)
    for name in arch:
        run("buildah", "manifest", "add", release.tls_option, release.image, f"docker://{release.image}-{name}")
    run("buildah", "manifest", "push", "--all", "--rm", release.tls_option, release.image, f"docker://{release.image}")
    run(_helm(), "push", f"--plain-http={release.plain_http}", chart, f"oci://{release.registry}/charts")


@command.command()
@click.option("--arch", type=click.Choice(ARCHITECTURES.values()), multiple=True, default=tuple(ARCHITECTURES.values()))
@click.option(
    "--key", type=click.Path(exists=True, path_type=Path), help="A cosign key. Default: the workflow's identity."
)
@click.pass_obj
def sign(release: Release, arch: tuple[str, ...], key: Path | None) -> None:
    """Sign the published image and chart, attach each architecture's SBOM, and sign the release's files."""
    signer = Signer(key, plain_http=release.plain_http)
    for name in arch:
        signer.attach_sbom(f"{release.image}-{name}", release.folder / f"gpulease-{release.version}-{name}.spdx.json")
    signer.sign(release.image)
    signer.sign(f"{release.registry}/charts/gpulease:{release.version}")
    signer.sign_files(release.folder)


if __name__ == "__main__":
    command()
