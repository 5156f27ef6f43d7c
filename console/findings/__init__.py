"""Detection of problems other than an endpoint being down. Celery stores the findings, and pages only read them."""

NOTIFICATION_GROUP = "findings"  # Celery notifies the relays' open consoles when findings change
