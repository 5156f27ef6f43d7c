"""The stored fingerprint of the deployment's secret key."""

from django.db import models


class SecretKeyFingerprint(models.Model):
    """One row, which identifies the secret key that the stored data is encrypted with."""

    fingerprint = models.CharField(max_length=64)

    def __str__(self) -> str:
        return self.fingerprint

    @classmethod
    def get_stored(cls) -> str | None:
        return cls.objects.values_list("fingerprint", flat=True).first()
