"""The SSRF check as a pure function. These tests open no connection."""

from ipaddress import ip_network

import pytest
from hypothesis import given
from hypothesis import strategies as st

from reach_common.http.ssrf import get_address_rejection_reason, get_url_rejection_reason

DENIED_NETWORKS = [ip_network("10.9.0.0/16")]


@pytest.mark.parametrize(
    "url",
    [
        "http://127.0.0.1:8080/reach",
        "http://[::1]:8080/",
        "https://10.8.0.1/a?b=c",
        "http://localhost",
        "http://my_agent.svc.cluster.local./x",
        "HTTP://Example.COM/é",
        "http://bücher.example/",
    ],
)
def test_loopback_private_and_named_hosts_are_allowed(url):
    assert get_url_rejection_reason(url, DENIED_NETWORKS) is None


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("http://169.254.169.254/", "link-local"),
        ("http://[fe80::1%25eth0]/", "link-local"),
        ("http://[::ffff:169.254.169.254]/", "link-local"),
        ("http://[64:ff9b::a9fe:a9fe]/", "link-local"),
        ("http://[fd00:ec2::254]/", "metadata"),
        ("http://100.100.100.200/", "metadata"),
        ("http://Metadata.Google.Internal./", "metadata"),
        ("http://10.9.1.1/", "denied network 10.9.0.0/16"),
        ("http://[::ffff:10.9.1.1]/", "denied network"),
        ("http://0.0.0.0:8080/", "not a unicast address"),
        ("http://2852039166/", "neither a host name"),
        ("http://0xa9fea9fe/", "neither a host name"),
        ("http://169.254.43518/", "neither a host name"),
        ("http://user:password@example.com/", "auth_token"),
        ("file:///etc/passwd", "http://"),
        ("localhost:8080/reach", "http://"),
        ("http:///reach", "http://"),
        ("http://example.com:0/", "http://"),
        ("http://example.com/a\r\nHost: b", "http://"),
        ("http://example.com:99999/", "not a URL"),
        ("http://[::1/", "not a URL"),
        ("http://[::1]@/", "not a URL"),
        ("http://[::1.]:1/", "neither a host name"),
        ("http://127.0.0.1./", "neither a host name"),
        ("http://[::1%25lo]/", "zone"),
    ],
)
def test_forbidden_url_is_rejected_with_its_cause(url, cause):
    assert cause in get_url_rejection_reason(url, DENIED_NETWORKS)


@given(st.ip_addresses(v=4))
def test_ipv4_mapped_address_is_checked_as_its_ipv4_address(address):
    expected_reason = get_address_rejection_reason(str(address), DENIED_NETWORKS)
    assert get_address_rejection_reason(f"::ffff:{address}", DENIED_NETWORKS) == expected_reason


@given(st.sampled_from(["", "http://", "https://["]), st.text() | st.text("a1.:/@[]%x-\\"))
def test_arbitrary_text_is_rejected_unless_it_is_an_http_url(prefix, text):
    reason = get_url_rejection_reason(prefix + text, DENIED_NETWORKS)
    assert reason or (prefix + text).lower().startswith("http")
