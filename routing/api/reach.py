"""The API that calls a capability."""

from functools import partial

from rest_framework.request import Request

from agent_reach.dispatch.outcome import NO_RESULT
from agent_reach.wire.types import ReachRequest, ReachResponse
from reach_common.errors import ValidationError, convert_to_problem
from reach_common.http.asgi import ALREADY_SENT, ApiResponse
from reach_common.http.sse import EventStream
from routing.api.base import CallView, execute_call
from routing.call import Call


class ReachView(CallView):
    may_stream = True

    async def post(self, request: Request, body: ReachRequest) -> ReachResponse | ApiResponse:
        """Send a payload to a healthy provider of a capability, and return its result.

        With `stream`, the response is `text/event-stream`: the agent's events, then `reach.done` or `reach.error`.
        """
        call = self.build_call(
            body.capability,
            body.payload,
            timeout_ms=body.timeout_ms,
            schema_version=body.schema_version,
            priority=body.priority,
            idempotent=body.idempotent,
            session=body.session,
            prefer=body.prefer,
            require=body.require,
            channels=body.channels,
            strategy=body.strategy,
        )
        if not body.stream:
            return await self.run_with_idempotency(call, partial(execute_call, self.dispatcher, call))
        if b"idempotency-key" in self.api_request.raw_headers:
            raise ValidationError("Idempotency-Key", "cannot be used with stream, since a stream is not stored.")
        return await self._stream_response(call)

    async def _stream_response(self, call: Call) -> ApiResponse:
        stream = EventStream(self.api_request)
        call.enable_streaming(stream.send_events)
        try:
            try:
                response = await execute_call(self.dispatcher, call)
            except Exception as error:
                if not stream.has_started:
                    raise
                await stream.send_json(
                    convert_to_problem(error).to_problem_details(call.trace_id), "reach.error", more_body=False
                )
            else:
                if response.result is not NO_RESULT:  # a non-streaming agent returned a complete result
                    await stream.send_json(response.result)
                    response.result = NO_RESULT
                await stream.send_json(response, "reach.done", more_body=False)
        finally:
            stream.close()
        return ALREADY_SENT
