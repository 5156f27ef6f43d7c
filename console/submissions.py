"""Stored form submissions, through which relays agree to run each one once.

A submission is identified by a fingerprint of the request. The database holds only a hash of the fingerprint, and the
response is encrypted with a key derived from it. So a stored response, which may show a new API key, can be read only
by repeating the request, and not with the database and `REACH_SECRET_KEY`.
"""

import zlib
from base64 import urlsafe_b64encode
from datetime import timedelta
from hashlib import sha256

import msgspec
from cryptography.fernet import Fernet
from django.conf import settings
from django.http import HttpRequest
from django.utils import timezone

from console.models import FormSubmission
from reach_common.db.leases import Lease

LEASE_DURATION = timedelta(seconds=20)
RESPONSE_RETENTION = timedelta(minutes=5)
SUBMISSION_RETENTION = timedelta(days=30)  # longer than a session, and a login invalidates the CSRF tokens before it


class StoredResponse(msgspec.Struct):
    status: int
    headers: dict[str, str]
    cookies: list[str]
    content: bytes
    permissions: list[str]  # of the user who received it


class Submission:
    lease: Lease  # set by a successful `claim`

    def __init__(self, request: HttpRequest) -> None:
        # Parsed fields, not the body: a browser chooses a new multipart boundary for each request.
        files = []
        for name, uploads in request.FILES.lists():
            for upload in uploads:
                files.append((name, sha256(upload.read()).hexdigest()))
                upload.seek(0)
        cookie = request.COOKIES.get(settings.CSRF_COOKIE_NAME)
        fingerprint = msgspec.json.encode([cookie, request.get_full_path(), list(request.POST.lists()), files])
        self._digest = sha256(b"digest" + fingerprint).hexdigest()
        self._cipher = Fernet(urlsafe_b64encode(sha256(b"cipher" + fingerprint).digest()))
        self._rows = FormSubmission.objects.filter(digest=self._digest)

    def find_row(self) -> FormSubmission | None:
        return self._rows.first()

    def claim(self) -> bool:
        """Return whether this request is the first, and so must run the view."""
        erase_expired_responses()
        defaults = {"leased_until": timezone.now() + LEASE_DURATION}
        row, is_created = FormSubmission.objects.get_or_create(digest=self._digest, defaults=defaults)
        if is_created:
            self.lease = Lease(self._rows, "leased_until", row.leased_until)
        return is_created

    def delete(self) -> None:
        self._rows.delete()

    def store_response(self, response: StoredResponse) -> None:
        ciphertext = self._cipher.encrypt(zlib.compress(msgspec.msgpack.encode(response), level=1)).decode()
        now = timezone.now()
        self._rows.update(completed_at=now, encrypted_response=ciphertext, response_expires_at=now + RESPONSE_RETENTION)

    def read_response(self, row: FormSubmission) -> StoredResponse | None:
        if row.response_expires_at is None or row.response_expires_at <= timezone.now():
            return None
        plaintext = zlib.decompress(self._cipher.decrypt(row.encrypted_response))
        return msgspec.msgpack.decode(plaintext, type=StoredResponse)


def erase_expired_responses() -> None:
    expired_rows = FormSubmission.objects.filter(response_expires_at__lte=timezone.now())
    expired_rows.update(encrypted_response="", response_expires_at=None)


def prune_submissions() -> None:
    erase_expired_responses()
    FormSubmission.objects.filter(created_at__lt=timezone.now() - SUBMISSION_RETENTION).delete()
