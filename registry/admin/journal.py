"""Admin pages for the journal, and for users and groups, whose changes are journaled."""

from contextlib import nullcontext
from typing import Any

from django import forms
from django.contrib import admin
from django.contrib.admin.models import ADDITION, CHANGE, DELETION, LogEntry
from django.contrib.auth import admin as auth_admin
from django.contrib.auth import forms as auth_forms
from django.contrib.auth import views as auth_views
from django.contrib.auth.models import Group, User
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.urls import reverse_lazy
from django.utils.html import format_html
from django.utils.text import Truncator

from registry import journal
from registry.admin.base import ReadOnlyAdmin, format_timestamp, get_actor
from registry.admin.locking import OptimisticLockAdmin, OptimisticLockMixin
from registry.models import JournalEntry

EVENTS_BY_ACTION_FLAG = {ADDITION: "created", CHANGE: "changed", DELETION: "deleted"}


@admin.register(JournalEntry)
class JournalAdmin(ReadOnlyAdmin):
    list_display = [format_timestamp, "actor", "format_change"]
    list_filter = ["topic"]
    search_fields = ["subject", "actor", "event"]

    @admin.display(description="change")
    def format_change(self, entry: JournalEntry) -> str:
        details = "; ".join(filter(None, [entry.reason, *entry.summary.splitlines()]))
        return format_html('{}<br><span class="quiet">{}</span>', entry, Truncator(details).chars(160))


class AuditLogMixin(OptimisticLockAdmin):
    """Copies the log entries of Django's user and group admin into the journal."""

    def log_addition(self, request: HttpRequest, obj: Any, message: Any) -> LogEntry:
        return _copy_to_journal(request, super().log_addition(request, obj, message))

    def log_change(self, request: HttpRequest, obj: Any, message: Any) -> LogEntry:
        return _copy_to_journal(request, super().log_change(request, obj, message))

    def log_deletions(self, request: HttpRequest, queryset: QuerySet[Any]) -> Any:
        for row in queryset:
            _copy_to_journal(request, LogEntry(object_repr=str(row), action_flag=DELETION))
        return super().log_deletions(request, queryset)


@journal.write_transaction()
def _copy_to_journal(request: HttpRequest, entry: LogEntry) -> LogEntry:
    event = EVENTS_BY_ACTION_FLAG[entry.action_flag]
    journal.record_entry(journal.Topic.USER, entry.object_repr, event, get_actor(request), entry.get_change_message())
    return entry


class PasswordChangeView(auth_views.PasswordChangeView):
    """Journals a change of the user's own password, for which Django writes no log entry."""

    success_url = reverse_lazy("admin:password_change_done")

    def get_context_data(self, **kwargs: Any) -> dict[str, Any]:
        return super().get_context_data(**admin.site.each_context(self.request), **kwargs)

    @journal.write_transaction()
    def form_valid(self, form: Any) -> HttpResponse:
        form.user.refresh_from_db()  # the form saves every column, which would undo a concurrent change
        journal.record_entry(
            journal.Topic.USER, self.request.user.get_username(), "password_set", get_actor(self.request)
        )
        return super().form_valid(form)


admin.site.unregister([User, Group])


class UserForm(OptimisticLockMixin, auth_forms.UserChangeForm):  # type: ignore[type-arg]
    pass


class GroupForm(OptimisticLockMixin, forms.ModelForm):  # type: ignore[type-arg]
    pass


@admin.register(User)
class UserAdmin(AuditLogMixin, auth_admin.UserAdmin):  # type: ignore[type-arg]
    form = UserForm
    readonly_fields = ["last_login"]  # if it were editable, each login would cause a conflict

    def user_change_password(self, request: HttpRequest, id: str, form_url: str = "") -> HttpResponse:
        """Load and save the user under the journal lock, because the form saves every column."""
        with journal.write_transaction() if request.method == "POST" else nullcontext():
            return super().user_change_password(request, id, form_url)


@admin.register(Group)
class GroupAdmin(AuditLogMixin, auth_admin.GroupAdmin):
    form = GroupForm
