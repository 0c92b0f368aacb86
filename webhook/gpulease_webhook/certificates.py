"""The webhook's self-signed serving certificates, and when to replace them. No I/O and no clock.

The API server trusts these certificates directly, so there is no authority whose key could sign anything else.
"""

import base64
import ipaddress
import secrets
from datetime import datetime, timedelta

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID
from msgspec import Struct

LIFETIME = timedelta(days=365)
RENEW_BEFORE = LIFETIME / 3
# How long a replaced certificate stays trusted, for replicas that still serve it.
OVERLAP = timedelta(minutes=10)
_CLOCK_SKEW = timedelta(hours=1)
_SLOTS = ("tls", "previous")


class Identity(Struct, frozen=True):
    """A certificate with its key."""

    certificate: bytes
    key: bytes
    names: frozenset[str]
    made: datetime
    expires: datetime

    @classmethod
    def from_pem(cls, certificate: bytes, key: bytes) -> "Identity":
        parsed = x509.load_pem_x509_certificate(certificate)
        if serialization.load_pem_private_key(key, None).public_key() != parsed.public_key():
            raise ValueError("the key does not belong to the certificate")
        names = parsed.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
        return cls(
            parsed.public_bytes(serialization.Encoding.PEM),
            key,
            frozenset(str(name.value) for name in names),
            made=parsed.not_valid_before_utc + _CLOCK_SKEW,
            expires=parsed.not_valid_after_utc,
        )


def make_identity(names: frozenset[str], now: datetime) -> Identity:
    key = ec.generate_private_key(ec.SECP256R1())
    # Some TLS libraries look a trusted certificate up by subject, so two in one bundle must differ in it.
    subject = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, f"gpulease-webhook-{secrets.token_hex(4)}")])
    certificate = (
        x509.CertificateBuilder(subject, subject, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - _CLOCK_SKEW)
        .not_valid_after(now + LIFETIME)
        .add_extension(x509.SubjectAlternativeName(map(_general_name, sorted(names))), critical=False)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return Identity.from_pem(certificate.public_bytes(pem), private)


def canonical_name(name: str) -> str:
    """As it will read back from a certificate. Raises ValueError for a name that none can hold."""
    return str(_general_name(name).value)


def _general_name(name: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(name))
    except ValueError:
        return x509.DNSName(name)


def renewed(stored: list[Identity], serving: Identity | None, names: frozenset[str], now: datetime) -> list[Identity]:
    """What the Secret should hold now, newest first."""
    valid = [identity for identity in stored if identity.expires > now]
    if valid and names <= valid[0].names and valid[0].expires - now > RENEW_BEFORE:
        return valid if now - valid[0].made < OVERLAP else valid[:1]
    outgoing = [serving] if serving and serving.expires > now else valid[:1]
    # The old names stay, or replicas with different flags would replace each other's certificate for ever.
    return [make_identity(names.union(*(identity.names for identity in valid)), now), *outgoing]


def ca_bundle(identities: list[Identity]) -> str:
    return base64.b64encode(b"".join(identity.certificate for identity in identities)).decode()


def to_secret_data(identities: list[Identity]) -> dict[str, str]:
    data = {}
    for slot, identity in zip(_SLOTS, identities, strict=False):
        data[f"{slot}.crt"] = base64.b64encode(identity.certificate).decode()
        data[f"{slot}.key"] = base64.b64encode(identity.key).decode()
    return data


def from_secret_data(data: dict[str, str]) -> list[Identity]:
    """Leaves out what is missing or damaged; `renewed` then replaces it."""
    identities = []
    for slot in _SLOTS:
        try:
            identities.append(Identity.from_pem(*(base64.b64decode(data[f"{slot}.{part}"]) for part in ("crt", "key"))))
        except (KeyError, ValueError, TypeError, UnsupportedAlgorithm, x509.ExtensionNotFound):
            continue
    return identities
