"""The certificate, keys and tokens of one sandbox, made afresh each time."""

import base64
import datetime
import ipaddress
import json
import secrets
from collections.abc import Mapping
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import NameOID
from msgspec import Struct

from gpulease_sandbox.folder import write_whole
from gpulease_sandbox.part import LOOPBACK

CERTIFICATE = "serving.crt"
KEY = "serving.key"
SIGNING_KEY = "tokens.key"
TOKENS = "tokens.csv"


class Login(Struct, frozen=True):
    """All that a kubeconfig of the sandbox says."""

    server: str
    authority: str  # PEM
    token: str

    @classmethod
    def load(cls, path: Path) -> "Login":
        config = json.loads(path.read_text())
        cluster = config["clusters"][0]["cluster"]
        authority = base64.b64decode(cluster["certificate-authority-data"]).decode()
        return cls(cluster["server"], authority, config["users"][0]["user"]["token"])

    def save(self, path: Path) -> Path:
        name = "gpulease-sandbox"
        authority = base64.b64encode(self.authority.encode()).decode()
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": name,
            "contexts": [{"name": name, "context": {"cluster": name, "user": name}}],
            "clusters": [{"name": name, "cluster": {"server": self.server, "certificate-authority-data": authority}}],
            "users": [{"name": name, "user": {"token": self.token}}],
        }
        write_whole(path, json.dumps(config, indent=2))
        return path


def write_keys(folder: Path) -> str:
    """Write the serving certificate and the key that signs ServiceAccount tokens. Return the authority as PEM."""
    authority_key, key, signing_key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(3))
    authority = (
        _draft("gpulease sandbox", authority_key, authority_key)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(x509.KeyUsage(True, False, False, False, False, True, False, False, False), critical=True)
        .sign(authority_key, hashes.SHA256())
    )
    names = [x509.DNSName("localhost"), x509.IPAddress(ipaddress.ip_address(LOOPBACK))]
    certificate = (
        _draft("localhost", key, authority_key)
        .add_extension(x509.SubjectAlternativeName(names), critical=False)
        .sign(authority_key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    write_whole(folder / CERTIFICATE, certificate.public_bytes(pem).decode())
    for name, private in ((KEY, key), (SIGNING_KEY, signing_key)):
        plain = private.private_bytes(pem, serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption())
        write_whole(folder / name, plain.decode())
    return authority.public_bytes(pem).decode()


def write_tokens(folder: Path, groups_by_user: Mapping[str, str]) -> dict[str, str]:
    """Write the API server's token file, and return each user's token."""
    tokens = {user: secrets.token_hex(24) for user in groups_by_user}
    lines = [f"{tokens[user]},{user},{user},{group}".rstrip(",") for user, group in groups_by_user.items()]
    write_whole(folder / TOKENS, "\n".join(lines) + "\n")
    return tokens


def _draft(name: str, key: ec.EllipticCurvePrivateKey, signer: ec.EllipticCurvePrivateKey) -> x509.CertificateBuilder:
    now = datetime.datetime.now(datetime.UTC)
    return (
        x509.CertificateBuilder()
        .subject_name(x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)]))
        .issuer_name(x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "gpulease sandbox")]))
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - datetime.timedelta(days=1))
        .not_valid_after(now + datetime.timedelta(days=365))
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()), critical=False)
    )
