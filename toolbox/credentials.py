"""Credentials at run time: the authentication added to a request, and the secrets to redact from its response."""

import os
from collections import deque
from collections.abc import Callable
from time import monotonic
from urllib.parse import quote_plus, urlencode

import msgspec

from agent_reach.dispatch.outcome import Outcome
from agent_reach.wire.types import Token
from reach_common import crypto
from reach_common.secret_forms import (
    Secret,
    Secrets,
    collect_endpoint_secrets,
    collect_token_secrets,
    encode_basic_credentials,
)
from registry.journal import Topic
from registry.replication.follower import ChangedSubjects
from toolbox.adapters import http_client
from toolbox.adapters.background import Once
from toolbox.adapters.base import AuthParameter, ToolAttempt, UpstreamError
from toolbox.models import Credential
from toolbox.specs import CredentialSpec

TOKEN_REQUEST_TIMEOUT_SECONDS = 10
MAX_REFRESH_MARGIN_SECONDS = 30
DEFAULT_TOKEN_LIFETIME_SECONDS = 300  # used if the token response omits `expires_in`


class TokenResponse(msgspec.Struct):
    access_token: Token
    expires_in: float = DEFAULT_TOKEN_LIFETIME_SECONDS


class RuntimeCredential:
    """A credential with its decrypted secret and, for OAuth 2, its cached access token."""

    def __init__(self, name: str, spec: CredentialSpec) -> None:
        self.name, self.spec = name, spec
        self._token = Once("the token request", self._fetch_token, TOKEN_REQUEST_TIMEOUT_SECONDS)
        self._refresh_at = 0.0
        self._recent_tokens: deque[Secrets] = deque(maxlen=4)
        self._secret = (os.environ.get(spec.env, "") if spec.env else spec.secret or "").strip("\r\n")
        self.secrets = self._configured_secrets = self._collect_configured_secrets()

    @property
    def secret(self) -> str:
        """The configured secret. Raises `UpstreamError` if it is unavailable."""
        if not self._secret:
            cause = "the secret cannot be decrypted and must be entered again"
            if self.spec.env:
                cause = f"the environment variable {self.spec.env} is not set on the relay"
            raise UpstreamError(f"credential {self.name} is unavailable: {cause}", Outcome.ABANDONED)
        return self._secret

    async def get_auth_parameter(self, tool_attempt: ToolAttempt) -> AuthParameter:
        spec, secret = self.spec, self.secret
        if spec.type == "oauth2":
            return await self._get_oauth_token(tool_attempt)
        if spec.type == "basic":
            return AuthParameter("Authorization", f"Basic {encode_basic_credentials(spec.username or '', secret)}")
        if spec.query:
            return AuthParameter(spec.query, secret, in_query=True)
        if not secret.isprintable():
            raise UpstreamError(
                f"credential {self.name} contains a character that is invalid in a header", Outcome.ABANDONED
            )
        if spec.type == "bearer":
            return AuthParameter("Authorization", f"Bearer {secret}")
        return AuthParameter(spec.header or "X-API-Key", secret)

    def invalidate_token(self, auth_parameter: AuthParameter) -> bool:
        """Discard `auth_parameter`, which the service rejected. Return whether a new token can be fetched."""
        if auth_parameter is self._token.value:
            self._token.value = None
        return self.spec.type == "oauth2"

    async def _get_oauth_token(self, tool_attempt: ToolAttempt) -> AuthParameter:
        """Return the cached access token, or fetch a new one. Concurrent calls share one token request."""
        if monotonic() >= self._refresh_at:
            self._token.value = None
        try:
            return await self._token.get(tool_attempt)
        except UpstreamError as error:
            reason = f"could not get an OAuth token for credential {self.name} ({error.reason})"
            raise UpstreamError(reason, Outcome.MISADDRESSED) from None

    async def _fetch_token(self, tool_attempt: ToolAttempt) -> AuthParameter:
        started_at = monotonic()
        try:
            response = await http_client.send_request(self._build_token_request(), tool_attempt, marks_sent=False)
            if response.status != 200:
                raise UpstreamError(f"token_url returned HTTP {response.status}")
            token = msgspec.json.decode(response.body, type=TokenResponse, strict=False)
        except (msgspec.DecodeError, ValueError):
            raise UpstreamError("the response has no valid access_token") from None
        self._recent_tokens.append(collect_token_secrets(token.access_token))
        self.secrets = sum(self._recent_tokens, self._configured_secrets)
        self._refresh_at = started_at + token.expires_in - min(MAX_REFRESH_MARGIN_SECONDS, token.expires_in / 10)
        return AuthParameter("Authorization", f"Bearer {token.access_token}")

    def _build_token_request(self) -> http_client.HttpRequest:
        """Return the request of the client credentials grant."""
        spec = self.spec
        form = {"grant_type": "client_credentials", **({"scope": " ".join(spec.scopes)} if spec.scopes else {})}
        headers = {"Content-Type": "application/x-www-form-urlencoded", "Accept": "application/json"}
        if spec.client_auth == "body":
            form |= {"client_id": spec.client_id or "", "client_secret": self._secret}
        else:
            headers["Authorization"] = f"Basic {self._encode_client_auth()}"
        return http_client.HttpRequest.from_url("POST", spec.token_url or "", headers, urlencode(form).encode())

    def _collect_configured_secrets(self) -> Secrets:
        spec, secret = self.spec, self._secret
        secrets = collect_endpoint_secrets(secret, spec.token_url or "")
        if secret and spec.type == "basic":
            return (*secrets, Secret(encode_basic_credentials(spec.username or "", secret)))
        if secret and spec.type == "oauth2":
            return (*secrets, Secret(self._encode_client_auth()))
        return secrets

    def _encode_client_auth(self) -> str:
        return encode_basic_credentials(quote_plus(self.spec.client_id or ""), quote_plus(self._secret))


class CredentialCache:
    """A relay's credentials by name, kept current by the journal follower."""

    def __init__(self) -> None:
        self.credentials: dict[str, RuntimeCredential] = {}

    def load_changes(self, changed_subjects: ChangedSubjects | None) -> Callable[[], None]:
        """Read all credentials if any changed, or if a tool did, which may refer to a new one."""
        if changed_subjects is not None and not (changed_subjects[Topic.CREDENTIAL] or changed_subjects[Topic.TOOL]):
            return lambda: None
        credentials = {row.name: self._load_credential(row) for row in Credential.objects.all()}

        def apply_changes() -> None:
            self.credentials = credentials

        return apply_changes

    def _load_credential(self, row: Credential) -> RuntimeCredential:
        """Return the credential of `row`. An unchanged one is reused, so that it keeps its OAuth token."""
        secret = crypto.decrypt_secret(row.encrypted_secret) or None
        spec = msgspec.convert(row.values | {"secret": secret}, CredentialSpec)
        cached = self.credentials.get(row.name)
        return cached if cached and cached.spec == spec else RuntimeCredential(row.name, spec)
