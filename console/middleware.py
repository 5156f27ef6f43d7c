"""Middleware shared by console and admin pages."""

from django.db import InterfaceError, OperationalError
from django.http import HttpRequest, HttpResponse
from django.http.response import HttpResponseBase
from django.template.loader import render_to_string
from django.utils import timezone
from django.utils.deprecation import MiddlewareMixin

from reach_common.db.executor import is_outage
from registry.models import Settings

# Inline scripts and styles are forbidden, so text that escapes HTML encoding cannot run code or send data.
CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
)


class PageMiddleware(MiddlewareMixin):
    """Sets the Content-Security-Policy header and the admin's time zone, and returns 503 during a database outage."""

    def process_request(self, request: HttpRequest) -> HttpResponse | None:
        """Activate the relay's time zone for admin pages, which render after their view has returned."""
        if request.path_info.startswith("/admin/"):
            try:
                timezone.activate(Settings.load_current().get_time_zone())
            except (OperationalError, InterfaceError) as error:  # Django calls process_exception only for views
                return self.process_exception(request, error)
        return None

    def process_response(self, request: HttpRequest, response: HttpResponseBase) -> HttpResponseBase:
        timezone.deactivate()
        response.headers.setdefault("Content-Security-Policy", CONTENT_SECURITY_POLICY)
        return response

    def process_exception(self, request: HttpRequest, error: Exception) -> HttpResponse | None:
        return render_unavailable() if is_outage(error) else None


def render_unavailable() -> HttpResponse:
    return HttpResponse(render_to_string("console/database_unavailable.html"), status=503, headers={"Retry-After": "5"})
