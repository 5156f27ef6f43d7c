"""Access control for console views. Any logged-in user may read; writes require the `console.operate` permission."""

from collections.abc import Callable
from functools import wraps
from typing import Any, Concatenate, NamedTuple, Self

from django.contrib import messages
from django.contrib.auth.decorators import login_required
from django.contrib.auth.models import User
from django.core.exceptions import PermissionDenied
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.utils import timezone
from django.utils.http import url_has_allowed_host_and_scheme
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_POST

from reach_common.errors import Problem
from registry.models import Settings

OPERATE_PERMISSION = "console.operate"

ViewFunction = Callable[Concatenate[HttpRequest, ...], HttpResponse]


class Permissions(NamedTuple):
    """The permissions that determine which buttons and links a live page shows."""

    can_operate: bool = False
    can_use_admin: bool = False

    @classmethod
    def from_user(cls, user: User) -> Self:
        can_operate = user.has_perm(OPERATE_PERMISSION)
        return cls(can_operate, can_operate and user.is_staff)


def page_view(view: ViewFunction) -> ViewFunction:
    """Decorate `view` to require a login, and `OPERATE_PERMISSION` for methods other than GET and HEAD.

    The view runs in the relay's time zone. A `Problem` that it raises becomes an error message and a redirect.
    """

    @wraps(view)
    def check_and_call_view(request: HttpRequest, /, **url_kwargs: Any) -> HttpResponse:
        if request.method not in ("GET", "HEAD") and not request.user.has_perm(OPERATE_PERMISSION):
            raise PermissionDenied
        try:
            with timezone.override(Settings.load_current().get_time_zone()):
                return view(request, **url_kwargs)
        except Problem as problem:
            messages.error(request, problem.detail)
            return redirect_back(request)

    return never_cache(login_required(check_and_call_view))


def action_view(view: Callable[..., str]) -> ViewFunction:
    """Decorate the POST handler of a button. A non-empty return value becomes a success message."""

    @wraps(view)
    def call_view_and_redirect(request: HttpRequest, /, **url_kwargs: Any) -> HttpResponse:
        if success_message := view(request, **url_kwargs):
            messages.success(request, success_message)
        return redirect_back(request)

    return require_POST(page_view(call_view_and_redirect))


def redirect_back(request: HttpRequest) -> HttpResponse:
    """Redirect a POST to its same-host `Referer`, and any other request to the overview."""
    referer = request.headers.get("Referer", "") if request.method == "POST" else ""
    return redirect(referer if url_has_allowed_host_and_scheme(referer, {request.get_host()}) else "overview")
