"""Read-your-writes consistency for admin and console pages."""

from django.http import HttpRequest, HttpResponse

from reach_common.http.middleware import AsyncMiddleware
from reach_common.services import SCOPE_KEY, get_service
from registry.replication.follower import JournalFollower


class ReadYourWritesMiddleware(AsyncMiddleware):
    """Syncs this relay's caches after a POST, so that the change takes effect before the response is sent."""

    async def __call__(self, request: HttpRequest) -> HttpResponse:
        response = await self.get_response(request)
        is_served_by_relay = SCOPE_KEY in getattr(request, "scope", ())  # not so with Django's test client
        if request.method == "POST" and is_served_by_relay:
            await get_service(request, JournalFollower).try_sync_journal()
        return response
