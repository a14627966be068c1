"""The certificate by which hosts know each other while they pass files on."""

from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

# Nothing trusts it after the run, so its dates need only span the error of a bare host's clock.
_SPAN = timedelta(days=3650)


def new_credential() -> str:
    """A key and its self-signed certificate, as PEM."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "inferfleet")])
    draft = x509.CertificateBuilder(
        name, name, key.public_key(), x509.random_serial_number(), now - _SPAN, now + _SPAN
    )
    pem = serialization.Encoding.PEM
    private = key.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    return (private + draft.sign(key, hashes.SHA256()).public_bytes(pem)).decode()
