"""Template filters and the `{% fragment %}` tag for console pages."""

import msgspec
from django import template
from django.template.base import FilterExpression, NodeList, Parser, Token
from django.utils.html import format_html
from django.utils.safestring import SafeString

from console import charts, formatting, page_urls
from console.findings.next_steps import get_next_step
from console.live import fragments
from console.models import Finding
from console.queries.incidents import describe_impact
from reach_common.redaction import redact_secrets
from registry.actions import incidents
from registry.models import TOOL_PREFIX
from routing.observability.stats_queries import MINUTE, StatsSummary

# The stored journal events whose codes do not explain themselves.
ENDPOINT_EVENT_LABELS = {"adjusted": "Settings changed", "leaving": "Shutting down", "staying": "Shutdown cancelled"}

register = template.Library()

for function in (
    formatting.format_percent,
    formatting.format_time,
    formatting.format_duration,
    formatting.format_count,
    formatting.format_list,
    describe_impact,
    get_next_step,
    incidents.get_incident_status,
    page_urls.get_capability_url,
    page_urls.get_endpoint_url,
    redact_secrets,
):
    register.filter(function)  # under the function's name


@register.filter
def strip_tool_prefix(name: str) -> str:
    return name.removeprefix(TOOL_PREFIX)


@register.filter
def link_if_tool(name: str) -> str:
    """Link `name` to its page if it is a tool. Any other name may be an unapproved tag, which has no page."""
    if name.startswith(TOOL_PREFIX):
        return format_html('<a href="{}">{}</a>', page_urls.get_tool_url(name), name)
    return name


@register.filter
def format_percentile(summary: StatsSummary, percentile: float) -> str:
    return formatting.format_latency(summary.latency.get_percentile(percentile))


@register.filter
def format_milliseconds(value: float) -> str:
    return formatting.format_latency(value / 1000)


@register.filter
def format_thousands(count: int) -> str:
    return f"{count:,}"


@register.filter
def humanize_code(code: str) -> str:
    return code.replace("_", " ")


@register.filter
def describe_endpoint_event(event: str) -> str:
    return ENDPOINT_EVENT_LABELS.get(event) or humanize_code(event).capitalize()


@register.filter
def format_json(value: object) -> str:
    return msgspec.json.format(msgspec.json.encode(value), indent=0).decode()


@register.filter
def render_evidence_chart(finding: Finding) -> SafeString:
    history, bucket_width = finding.p99_history, finding.history_bucket_minutes * MINUTE
    tooltips = (
        f"{formatting.format_duration(bucket_width * (len(history) - index))} ago\np99 {formatting.format_latency(p99)}"
        for index, p99 in enumerate(history)
    )
    label = f"p99 over the last {formatting.format_duration(bucket_width * len(history))}"
    return charts.render_sparkline(history, tooltips, label)


class FragmentNode(template.Node):
    """Stores its rendered body in the context's `region`, and outputs a placeholder."""

    def __init__(self, name_parts: list[FilterExpression], body: NodeList) -> None:
        self._name_parts, self._body = name_parts, body

    def render(self, context: template.Context) -> SafeString:
        region = context.get("region")
        if region is None:  # the template is included in a page without live updates
            return self._body.render(context)
        name = "-".join([str(expression.resolve(context)) for expression in self._name_parts])
        region[name] = ""  # reserve the position, so that this fragment precedes its children
        region[name] = self._body.render(context)
        return fragments.make_placeholder(name)


@register.tag("fragment")
def parse_fragment_tag(parser: Parser, token: Token) -> FragmentNode:
    """Parse `{% fragment "rate" endpoint.pk %}…{% endfragment %}`, which defines a live fragment such as `rate-7`."""
    body = parser.parse(("endfragment",))
    parser.delete_first_token()
    return FragmentNode([parser.compile_filter(argument) for argument in token.split_contents()[1:]], body)
