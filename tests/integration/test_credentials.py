"""Tokens that expire, and the certificates of clusters that were made long ago."""

import asyncio
import datetime
import ipaddress
import json
import os
import ssl
import subprocess
import sys
from pathlib import Path

import pytest
from aiohttp import web
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from gpulease.kube.api import NODES
from gpulease.kube.client import connect
from gpulease.kube.errors import ApiError
from gpulease_sandbox import programs
from gpulease_sandbox.credentials import Login
from gpulease_sandbox.part import LOOPBACK, free_port

ROOT = Path(__file__).parents[2]
PEM = serialization.Encoding.PEM


async def test_an_exec_plugin_is_run_again_when_its_token_is_refused(cluster, tmp_path):
    def issue(token):
        credential = {"apiVersion": version, "kind": "ExecCredential", "status": {"token": token}}
        (tmp_path / "credential").write_text(json.dumps(credential))

    version, kubeconfig = "client.authentication.k8s.io/v1beta1", cluster.api.login.save(tmp_path / "kubeconfig")
    plugin = {
        "apiVersion": version,
        "command": "sh",
        "args": ["-c", 'echo >> "$0/runs"; cat "$0/credential"', str(tmp_path)],
    }
    config = json.loads(kubeconfig.read_text())
    config["users"][0]["user"] = {"exec": plugin}
    kubeconfig.write_text(json.dumps(config))
    issue("expired")
    async with connect(kubeconfig) as api:
        with pytest.raises(ApiError, match="Unauthorized"):
            await api.list(NODES)
        issue(cluster.api.login.token)
        await asyncio.gather(*(api.list(NODES) for _ in range(5)))
    assert len((tmp_path / "runs").read_text()) == 3


def old_authority(folder):
    """One without key identifiers or key usage. Returns it, and a context that serves a certificate for loopback."""

    def signed(name, key, extension):
        now, issuer, subject = datetime.datetime.now(datetime.UTC), *map(x509.Name.from_rfc4514_string, ("CN=ca", name))
        days = datetime.timedelta(days=1)
        builder = x509.CertificateBuilder(issuer, subject, key.public_key(), 1 + len(name), now - days, now + days)
        return builder.add_extension(extension, critical=False).sign(signer, hashes.SHA256()).public_bytes(PEM)

    signer, key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    leaf = signed("CN=server", key, x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address(LOOPBACK))]))
    private = key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    (folder / "server.pem").write_bytes(leaf + private)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "server.pem")
    return signed("CN=ca", signer, x509.BasicConstraints(ca=True, path_length=None)).decode(), context


CALL = """
import asyncio, ssl, sys
from gpulease.kube.client import connect
from gpulease.kube.errors import ApiError

async def main():
    assert ssl.create_default_context().verify_flags & ssl.VERIFY_X509_STRICT
    for kubeconfig in sys.argv[1:]:
        async with connect(kubeconfig) as api:
            try:
                print((await api.call("GET", "/version"))["answer"])
            except ApiError as error:
                print(error)

asyncio.run(main())
"""


@pytest.fixture
def shipped_python(tmp_path):
    """The Python of the Dockerfile's base image, with the image's pinned dependencies."""
    version = (ROOT / "Dockerfile").read_text().partition("library/python:")[2].partition("-")[0]
    python = programs.fetch(f"python-{version}", [f"python {version}.*"]) / "python"
    install = [sys.executable, "-m", "pip", f"--python={python}", "install", "--quiet", "--no-compile"]
    pins = f"--constraint={ROOT / 'requirements.txt'}"
    needed = "kubernetes", "aiohttp", "orjson", "msgspec"
    subprocess.run([*install, f"--target={tmp_path / 'site'}", pins, *needed], check=True)
    return python, os.environ | {"PYTHONPATH": f"{ROOT / 'core'}:{tmp_path / 'site'}"}


@pytest.mark.slow
async def test_the_shipped_python_takes_an_old_authority_and_still_checks_chain_and_name(shipped_python, tmp_path):
    async def answer(_):
        return web.json_response({"answer": "served"})

    (other, _), (authority, context), port = old_authority(tmp_path), old_authority(tmp_path), free_port()
    runner = web.ServerRunner(web.Server(answer))
    await runner.setup()
    await web.TCPSite(runner, LOOPBACK, port, ssl_context=context).start()
    logins = (LOOPBACK, authority), (LOOPBACK, other), ("localhost", authority)
    files = [Login(f"https://{host}:{port}", ca, "t").save(tmp_path / str(n)) for n, (host, ca) in enumerate(logins)]
    python, env = shipped_python
    result = await asyncio.to_thread(
        subprocess.run, [python, "-c", CALL, *files], env=env, capture_output=True, text=True
    )
    await runner.cleanup()
    assert result.returncode == 0, result.stderr
    trusted, untrusted, misnamed = result.stdout.splitlines()
    assert trusted == "served" and "CERTIFICATE_VERIFY_FAILED" in untrusted and "Hostname mismatch" in misnamed
