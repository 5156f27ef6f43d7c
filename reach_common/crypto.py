"""Secrets at rest: upstream credentials are encrypted, and API keys are stored only as a hash.

The salt passed to `salted_hmac` is part of the stored format. Changing it makes existing data unreadable.
"""

from base64 import urlsafe_b64encode
from functools import cache
from hashlib import sha256

from cryptography.fernet import Fernet, InvalidToken
from django.conf import settings
from django.db.models import Model
from django.utils.crypto import salted_hmac


def hash_api_key(api_key: bytes) -> str:
    """Return the SHA-256 of `api_key`. A fast hash is sufficient because API keys are long and random."""
    return sha256(api_key).hexdigest()


def encrypt_secret(secret: str, secret_key: str | None = None) -> str:
    """Encrypt with `secret_key`, by default REACH_SECRET_KEY. Store the result in a field named `encrypted_*`."""
    return _create_fernet(secret_key or settings.SECRET_KEY).encrypt(secret.encode()).decode()


def decrypt_secret(ciphertext: str) -> str | None:
    """Return the plaintext, or None if `ciphertext` was encrypted with another REACH_SECRET_KEY."""
    try:
        return _create_fernet(settings.SECRET_KEY).decrypt(ciphertext).decode()
    except InvalidToken:
        return None


def derive_key(purpose: str, subject: str) -> bytes:
    """Derive a 32-byte key from REACH_SECRET_KEY. Every relay of a deployment derives the same one."""
    return salted_hmac("registry.vault", f"{purpose} {subject}", settings.SECRET_KEY, algorithm="sha256").digest()


def compute_fingerprint(secret_key: str) -> str:
    return salted_hmac("registry.vault", "fingerprint", secret_key, algorithm="sha256").hexdigest()


def list_encrypted_fields(model: type[Model]) -> list[str]:
    """Return the names of the fields that a rotation of the secret key re-encrypts."""
    return [field.name for field in model._meta.fields if field.name.startswith("encrypted_")]


@cache
def _create_fernet(secret_key: str) -> Fernet:
    key = salted_hmac("registry.vault", "credentials", secret_key, algorithm="sha256").digest()
    return Fernet(urlsafe_b64encode(key))
