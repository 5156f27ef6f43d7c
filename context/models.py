"""Models for contexts and their history.

Tokens are counted once, when a message is appended, so a window reads only the messages that it returns. User text is
stored JSON-encoded, because PostgreSQL rejects a NUL character but accepts its escape sequence.
"""

from django.db import models
from django.db.models import Q
from django.utils import timezone

NO_POSITION = -1


class Context(models.Model):
    """A stored conversation. This row's lock serializes writers. Readers take no lock."""

    # Null after deletion, until the context's rows are purged.
    name = models.CharField(max_length=128, null=True)  # noqa: DJ001
    owner = models.CharField(max_length=128, db_index=True)
    shared_with = models.JSONField(default=list)
    rules = models.JSONField(default=dict)
    created_at = models.DateTimeField(default=timezone.now)
    used_at = models.DateTimeField(default=timezone.now, db_index=True)

    length = models.IntegerField(default=0)  # number of messages
    tokens = models.BigIntegerField(default=0)
    size_bytes = models.BigIntegerField(default=0)  # charged to the owner's quota
    last_user_position = models.IntegerField(default=NO_POSITION)

    # Of a recent window. Appends prepare summaries for this size.
    window_max_tokens = models.IntegerField(default=0)
    window_available_tokens = models.IntegerField(default=0)  # what the required messages left

    summarized_position = models.IntegerField(default=NO_POSITION)  # last position that any summary covers
    summarized_tokens = models.BigIntegerField(default=0)
    summary_locked_until = models.DateTimeField(default=timezone.now)  # end of a lease or of a backoff
    summary_failure_count = models.IntegerField(default=0)
    summary_error = models.TextField(blank=True)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["name", "owner"], name="one_context_per_name_and_owner")]

    def __str__(self) -> str:
        return self.name or "A deleted context"


class ContextChild(models.Model):
    """Base class of the models that belong to one context."""

    # Not indexed here: each table has a composite index that starts with this column.
    context = models.ForeignKey(Context, models.CASCADE, db_index=False, related_name="+")

    class Meta:
        abstract = True


class Message(ContextChild):
    position = models.IntegerField()
    block = models.IntegerField()  # position of its Block: its own, or for a tool result that of the tool call
    role = models.CharField(max_length=16)
    kind = models.CharField(max_length=64)
    tags = models.JSONField()
    pinned = models.BooleanField()
    author = models.CharField(max_length=128)
    at = models.DateTimeField()
    tokens = models.IntegerField()
    # The large columns come last, so that SQLite can read the others without scanning past them.
    truncated_body = models.TextField(null=True)  # noqa: DJ001  # only for a long tool call or result
    normalized_body = models.TextField(null=True)  # noqa: DJ001  # what a window contains, if not `body`
    body = models.TextField()

    class Meta:
        constraints = [models.UniqueConstraint(fields=["context", "position"], name="one_message_per_position")]
        indexes = [models.Index(fields=["context", "block"], name="messages_of_block")]

    def __str__(self) -> str:
        return f"Message {self.position}"


class Block(ContextChild):
    """The unit that a window includes or omits: one message, or an exchange (tool calls and their results)."""

    position = models.IntegerField()
    end = models.IntegerField()  # position of the last message
    role = models.CharField(max_length=16)
    rank = models.SmallIntegerField()  # see window/retention_rules.py
    pinned = models.BooleanField()
    tokens = models.IntegerField()
    truncated_tokens = models.IntegerField()
    labels = models.TextField()  # union over its messages, such as " role:user kind:message tag:draft "

    class Meta:
        constraints = [models.UniqueConstraint(fields=["context", "position"], name="one_block_per_position")]
        indexes = [models.Index(fields=["context", "rank", "end"], name="blocks_by_rank")]

    def __str__(self) -> str:
        return f"Block {self.position}"


class ToolCall(ContextChild):
    """A tool call. Windows use `window_id`, which is unique and valid for both APIs, in place of `original_id`."""

    original_id = models.CharField(max_length=256)
    window_id = models.CharField(max_length=40)
    block = models.IntegerField()
    author = models.CharField(max_length=128)
    is_answered = models.BooleanField(default=False)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["context", "window_id"], name="one_call_per_id")]
        indexes = [models.Index(fields=["context", "original_id"], condition=Q(is_answered=False), name="open_calls")]

    def __str__(self) -> str:
        return self.original_id


class AppendIdempotencyRecord(ContextChild):
    """The result of an append that had an Idempotency-Key."""

    key = models.CharField(max_length=64)  # SHA-256 of the API key name and the Idempotency-Key
    fingerprint = models.CharField(max_length=64)  # SHA-256 of the request body
    first_position = models.IntegerField()  # of the first appended message

    class Meta:
        constraints = [models.UniqueConstraint(fields=["context", "key"], name="one_receipt_per_key")]

    def __str__(self) -> str:
        return f"Append at position {self.first_position}"


class StateVersion(ContextChild):
    """One version of a key state value."""

    key = models.CharField(max_length=128)
    version = models.IntegerField()
    is_current = models.BooleanField(default=True)
    author = models.CharField(max_length=128)
    at = models.DateTimeField(default=timezone.now)
    text = models.TextField()

    class Meta:
        constraints = [models.UniqueConstraint(fields=["context", "key", "version"], name="one_value_per_version")]
        indexes = [models.Index(fields=["context", "key"], condition=Q(is_current=True), name="current_values")]

    def __str__(self) -> str:
        return f"{self.key}, version {self.version}"


class Summary(ContextChild):
    """A summary of the messages up to `last_position`. Earlier summaries are retained for larger budgets."""

    last_position = models.IntegerField()
    covered_tokens = models.BigIntegerField()
    requested_tokens = models.IntegerField()  # `max_tokens` in the call to the summarizer
    tokens = models.IntegerField()
    agent_id = models.CharField(max_length=128)
    at = models.DateTimeField(default=timezone.now)
    text = models.TextField()

    class Meta:
        indexes = [models.Index(fields=["context", "covered_tokens"], name="summaries_in_order")]

    def __str__(self) -> str:
        return f"Summary up to position {self.last_position}"
