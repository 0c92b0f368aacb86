"""Signs what a release has published, with cosign, and describes its images with syft."""

import hashlib
from pathlib import Path

from gpulease_sandbox.programs import fetch
from tools.build_image import run

# Neither is in Debian, so both come from conda-forge, as the sandbox's programs do.
_PROGRAMS = ["cosign >=3,<4", "syft >=1,<2"]


class Signer:
    """Without a key, cosign signs as the workflow that runs it, and records that in Sigstore's public log."""

    def __init__(self, key: Path | None, *, plain_http: bool) -> None:
        self._bin = fetch("signing", _PROGRAMS)
        self._registry = [f"--allow-http-registry={plain_http}"]
        self._syft = {"SYFT_CHECK_FOR_APP_UPDATE": "false", "SYFT_REGISTRY_INSECURE_USE_HTTP": str(plain_http)}
        self._identity = [
            "--yes",
            *([f"--key={key}", "--use-signing-config=false", "--tlog-upload=false"] if key else []),
        ]

    def sign(self, reference: str) -> None:
        """An image for several architectures is signed with each of its parts."""
        run(self._bin / "cosign", "sign", "--recursive", *self._identity, *self._registry, reference)

    def attach_sbom(self, reference: str, sbom: Path) -> None:
        """Also leaves the SBOM in the file `sbom`."""
        variables = (f"{name}={value}" for name, value in self._syft.items())
        run("env", *variables, self._bin / "syft", "scan", f"registry:{reference}", f"--output=spdx-json={sbom}")
        statement = "--type=spdxjson", f"--predicate={sbom}"
        run(self._bin / "cosign", "attest", *statement, *self._identity, *self._registry, reference)

    def sign_files(self, folder: Path) -> None:
        """One signature covers the checksums of them all."""
        sums = folder / "SHA256SUMS"
        files = sorted(path for path in folder.iterdir() if not path.name.startswith(sums.name))
        sums.write_text("".join(f"{hashlib.sha256(path.read_bytes()).hexdigest()}  {path.name}\n" for path in files))
        run(self._bin / "cosign", "sign-blob", *self._identity, f"--bundle={sums}.sigstore.json", sums)
