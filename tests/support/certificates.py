"""TLS certificates for servers on loopback."""

import ipaddress
import ssl
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec


def create_self_signed_certificate(directory):
    """Return a server's TLS context for 127.0.0.1, and the PEM file that a client must trust."""
    private_key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    subject = x509.Name.from_rfc4514_string("CN=server")
    validity = now - timedelta(days=1), now + timedelta(days=1)
    builder = x509.CertificateBuilder(subject, subject, private_key.public_key(), 1, *validity)
    alternative_name = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    certificate = builder.add_extension(alternative_name, critical=False).sign(private_key, hashes.SHA256())
    encoding = serialization.Encoding.PEM
    pem_path = directory / "server.pem"
    pem_path.write_bytes(
        certificate.public_bytes(encoding)
        + private_key.private_bytes(encoding, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    tls_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls_context.load_cert_chain(pem_path)
    return tls_context, pem_path
