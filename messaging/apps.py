"""App configuration: connects the receiver for API key revocation."""

from django.apps import AppConfig


class MessagingConfig(AppConfig):
    name = "messaging"

    def ready(self) -> None:
        from messaging.delivery.request_expiry import expire_pending_requests
        from registry.signals import last_api_key_revoked

        last_api_key_revoked.connect(expire_pending_requests)
