"""Runs each console or admin form submission once, and replays the first response to duplicates.

Django masks the CSRF token differently in every response, so the token identifies one rendering of a page, and no form
needs its own nonce. A request that repeats the token, URL and fields of an earlier one is a double click or a reload. A
script that sends the unmasked cookie value, or a header, identifies no rendering and is not deduplicated.
"""

import asyncio
import re
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.middleware.csrf import CSRF_TOKEN_LENGTH, get_token
from django.shortcuts import render
from django.utils import timezone

from console.middleware import render_unavailable
from console.models import FormSubmission
from console.submissions import LEASE_DURATION, StoredResponse, Submission
from reach_common.db.executor import DatabaseExecutor, DatabaseUnavailable
from reach_common.http.middleware import AsyncMiddleware

POLL_INTERVAL_SECONDS = 0.1
DOUBLE_CLICK_WINDOW = timedelta(seconds=5)
CSRF_INPUT_PATTERN = re.compile(rb'(?<=name="csrfmiddlewaretoken" value=")\w+')
REJECTION_STATUSES = (403, 404, 405)

_executor = DatabaseExecutor("submissions", thread_count=4)


@dataclass
class RequestState:
    claimed_submission: Submission | None = None  # set if this request runs the view
    is_duplicate: bool = False
    permissions: list[str] = field(default_factory=list)
    replayed_cookies: list[str] = field(default_factory=list)


class DeduplicationMiddleware(AsyncMiddleware):
    """Must precede SessionMiddleware, so that a stored response includes the session and message cookies."""

    async def __call__(self, request: HttpRequest) -> HttpResponse:
        if request.method != "POST":
            return await self.get_response(request)
        state = request.META[__name__] = RequestState()
        task = asyncio.create_task(self._get_and_record_response(request, state))
        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError:
            # A second click closes the first connection, and Django then cancels its request. The duplicate needs the
            # response, so the view runs to completion. A duplicate that is only waiting can be cancelled.
            if state.is_duplicate:
                task.cancel()
            await task
            raise

    async def process_view(self, request: HttpRequest, *_: Any) -> HttpResponse | None:
        if request.method != "POST" or len(request.POST.get("csrfmiddlewaretoken", "")) != CSRF_TOKEN_LENGTH:
            return None
        state: RequestState = request.META[__name__]
        try:
            submission = await _executor.run_with_timeout(_claim_submission, request, state)
            if submission is None:
                return None
            state.is_duplicate = True
            row = await _executor.run_with_timeout(submission.find_row)
            while row and row.is_running():  # possibly on another relay
                await asyncio.sleep(POLL_INTERVAL_SECONDS)
                row = await _executor.run_with_timeout(submission.find_row)
            if row is None:  # the first request had no side effect
                state.is_duplicate = False
                return await self.process_view(request)
            return await _executor.run_with_timeout(_replay_response, request, state, submission, row)
        except DatabaseUnavailable:
            return render_unavailable()

    async def _get_and_record_response(self, request: HttpRequest, state: RequestState) -> HttpResponse:
        view_task = asyncio.ensure_future(self.get_response(request))
        try:
            while not (await asyncio.wait([view_task], timeout=LEASE_DURATION.total_seconds() / 4))[0]:
                if state.claimed_submission:
                    with suppress(DatabaseUnavailable):
                        await _executor.run_with_timeout(state.claimed_submission.lease.renew, LEASE_DURATION)
        finally:
            view_task.cancel()
        response = view_task.result()
        for cookie in state.replayed_cookies:
            response.cookies.load(cookie)
        if state.claimed_submission:
            # If this write fails, the lease expires and a duplicate reports an unknown outcome.
            with suppress(DatabaseUnavailable):
                await _executor.run_with_timeout(
                    _record_response, state.claimed_submission, response, state.permissions
                )
        return response


def _claim_submission(request: HttpRequest, state: RequestState) -> Submission | None:
    """Return the submission if an earlier request has claimed it, or None if this request must run the view."""
    submission = Submission(request)
    state.permissions = _get_permissions(request)
    if submission.find_row():  # before the login check: a password change ends the session of its own duplicate
        return submission
    if not request.user.is_authenticated:
        return None
    if not submission.claim():
        return submission
    state.claimed_submission = submission
    return None


def _get_permissions(request: HttpRequest) -> list[str]:
    user = request.user
    return [f"user={user.pk}", f"is_staff={user.is_staff}", *sorted(user.get_all_permissions())]


def _record_response(submission: Submission, response: HttpResponse, permissions: list[str]) -> None:
    # A download leaves its page open, so the same token may legitimately request it again.
    if response.status_code in REJECTION_STATUSES or response.has_header("Content-Disposition"):
        submission.delete()
    elif response.status_code >= 500:
        submission.lease.release()
    else:
        headers = {name: value for name, value in response.items() if name != "Content-Length"}
        cookies = [cookie.OutputString() for cookie in response.cookies.values()]
        submission.store_response(StoredResponse(response.status_code, headers, cookies, response.content, permissions))


def _replay_response(
    request: HttpRequest, state: RequestState, submission: Submission, row: FormSubmission
) -> HttpResponse:
    stored_response = submission.read_response(row)
    is_forbidden = stored_response and stored_response.content and stored_response.permissions != state.permissions
    if stored_response is None or row.completed_at is None or is_forbidden:
        context = {"is_complete": bool(row.completed_at)}
        return render(request, "console/duplicate_submission.html", context, status=409)
    if timezone.now() - row.completed_at <= DOUBLE_CLICK_WINDOW:
        state.replayed_cookies = stored_response.cookies
    elif not stored_response.content:  # its message may no longer be true
        messages.warning(request, "This form was already submitted. The duplicate was ignored.")
    # A new token makes this a new rendering, from which the action can be repeated.
    content = CSRF_INPUT_PATTERN.sub(get_token(request).encode(), stored_response.content)
    return HttpResponse(content, status=stored_response.status, headers=stored_response.headers)
