"""TLS for gRPC and for Python's `ssl`, which take no pre-shared key.

Whoever has the job's secret derives the same authority from it, trusts only that, and signs a
certificate of its own with it. So nothing is stored or handed out.
"""

import dataclasses
import datetime
import functools
import socket
import ssl

from weft_coordinator.address import parse
from weft_coordinator.secret import authority_key

NAME = "job.invalid"
"""What every certificate is for, whatever its host."""
NEEDS_TOKEN = (
    "WEFT_TLS=on needs WEFT_TOKEN, from which its keys are derived. Set the same long, random "
    "value on every host, such as the output of `openssl rand -hex 32`."
)
SAME_EVERYWHERE = "Set the same WEFT_TLS on every host, and for a standalone coordinator."
_PROBE_SECONDS = 1.0


@dataclasses.dataclass(frozen=True)
class Identity:
    """All in PEM."""

    authority: bytes
    certificate: bytes
    key: bytes = dataclasses.field(repr=False)


@functools.cache
def identity(token: str) -> Identity:
    # Here, so that a job in the clear doesn't wait for it to load.
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    # A key must be above 0, and below the order of the curve.
    signer = ec.derive_private_key(int.from_bytes(authority_key(token)) // 2 + 1, ec.SECP256R1())
    own = ec.generate_private_key(ec.SECP256R1())

    def name(text: str) -> x509.Name:
        return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, text)])

    def certify(subject: str, key: ec.EllipticCurvePrivateKey) -> bytes:
        # It is good for all time, so hosts' clocks don't matter.
        builder = x509.CertificateBuilder(
            issuer_name=name("job"),
            subject_name=name(subject),
            public_key=key.public_key(),
            serial_number=x509.random_serial_number(),
            not_valid_before=datetime.datetime(1970, 1, 1),
            not_valid_after=datetime.datetime(9999, 12, 31),
        )
        builder = builder.add_extension(x509.BasicConstraints(key is signer, None), critical=True)
        names = x509.SubjectAlternativeName([x509.DNSName(NAME)])
        builder = builder.add_extension(names, critical=False)
        return builder.sign(signer, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)

    key = own.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    return Identity(certify("job", signer), certify(NAME, own), key)


def trusting(token: str | None, *, server: bool = False) -> ssl.SSLContext:
    """A context for TLS 1.3 that accepts only a peer with that secret, and has no certificate."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server else ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.verify_mode = ssl.CERT_REQUIRED
    if token is not None:
        context.load_verify_locations(cadata=identity(token).authority.decode())
    return context


def explain(error: OSError, tls: bool) -> str | None:
    """What the failure of a TLS handshake says of the server, as "has ...", if anything.

    `tls` is this side's setting.
    """
    if isinstance(error, ssl.SSLCertVerificationError):
        if tls:
            return "has another WEFT_TOKEN: the secret is wrong. Set the same one on every host."
        return f"has WEFT_TLS=on, and this host doesn't. {SAME_EVERYWHERE}"
    if tls and isinstance(error, ssl.SSLError) and error.reason == "WRONG_VERSION_NUMBER":
        return f"doesn't use TLS, and this host has WEFT_TLS=on. {SAME_EVERYWHERE}"
    return None


def find_mismatch(address: str, token: str, tls: bool) -> str | None:
    """As `explain`, for a server that seems not to answer. It is sent only a TLS greeting."""
    context = trusting(token if tls else None)
    context.set_alpn_protocols(["h2"])
    try:
        with (
            socket.create_connection(parse(address), _PROBE_SECONDS) as connection,
            context.wrap_socket(connection, server_hostname=NAME),
        ):
            return None
    except OSError as error:
        return explain(error, tls)
    except ValueError:  # One of gRPC's other forms of address.
        return None
