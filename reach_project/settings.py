"""Django settings for both deployments: embedded by default, and production when DATABASE_URL and REDIS_URL are set."""

import socket
from datetime import timedelta
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from django.core.exceptions import ImproperlyConfigured

from agent_reach.wire.types import MAX_BODY_BYTES
from reach_project.environment import env, get_data_directory, read_or_create_secret, read_variable

BASE_DIR = Path(__file__).resolve().parent.parent
DATABASE_URL = read_variable("DATABASE_URL")
REDIS_URL = read_variable("REDIS_URL")
PRODUCTION = bool(DATABASE_URL)

if bool(DATABASE_URL) != bool(REDIS_URL):
    raise ImproperlyConfigured(
        "Set both DATABASE_URL and REDIS_URL for production, or neither for the embedded default."
    )

DATABASES: dict[str, dict[str, Any]]
CHANNEL_LAYERS: dict[str, dict[str, Any]]
if PRODUCTION:
    from reach_common.db.postgres_connection import TimeoutConnection
    from reach_project.data.transaction_settings import create_cursor_class

    SECRET_KEY = read_variable("REACH_SECRET_KEY")
    if not SECRET_KEY:
        raise ImproperlyConfigured("Set REACH_SECRET_KEY to a long random string, the same on every relay and worker.")
    if urlsplit(DATABASE_URL).scheme not in ("postgres", "postgresql"):
        raise ImproperlyConfigured("DATABASE_URL must start with postgres:// or postgresql://.")
    _database = env.db_url_config(DATABASE_URL)
    _database["PASSWORD"] = read_variable("DATABASE_PASSWORD") or _database["PASSWORD"]
    _database["CONN_HEALTH_CHECKS"] = True
    _pool_options = {"min_size": 1, "max_size": int(read_variable("REACH_DATABASE_POOL") or 10), "timeout": 5}
    _database["OPTIONS"] = {
        # The pool's reconnect backoff doubles, up to minutes. After reconnect_timeout, the next request restarts it.
        "pool": {**_pool_options, "reconnect_timeout": 2, "connection_class": TimeoutConnection},
        "connect_timeout": 5,
        # An unreachable host sends no RST, and with the default TCP settings would block a thread for 15 minutes or
        # more.
        "keepalives_idle": 10,
        "keepalives_interval": 5,
        "tcp_user_timeout": 20_000,
        **_database.get("OPTIONS", {}),
    }
    _database["OPTIONS"]["cursor_factory"] = create_cursor_class(_database["OPTIONS"].get("options", ""))
    # A server-side cursor outlives its transaction, and a pooler may run the next one on another server connection.
    _database["DISABLE_SERVER_SIDE_CURSORS"] = True
    DATABASES = {"default": _database}
    # channels-redis blocks for 5 s per read, and redis-py's default socket timeout would interrupt that.
    _redis_options = {"address": REDIS_URL, "socket_timeout": 10, "socket_connect_timeout": 2}
    # A running relay renews its group memberships. By default, a stopped one would get notifications for a day.
    _channel_layer_config = {"hosts": [_redis_options], "group_expiry": 300}
    CHANNEL_LAYERS = {"default": {"BACKEND": "channels_redis.core.RedisChannelLayer", "CONFIG": _channel_layer_config}}
else:
    DATA_DIR = get_data_directory()
    try:
        DATA_DIR.mkdir(mode=0o700, parents=True, exist_ok=True)
        SECRET_KEY = read_variable("REACH_SECRET_KEY") or read_or_create_secret(DATA_DIR / "secret_key")
        if not (DATA_DIR / "relay.sqlite3").exists():
            # It stores sessions, and others may be able to read DATA_DIR.
            (DATA_DIR / "relay.sqlite3").touch(mode=0o600)
    except OSError as error:
        raise ImproperlyConfigured(f"Cannot use the data directory {DATA_DIR}: {error.strerror}.") from None
    DATABASES = {
        "default": {
            "ENGINE": "django.db.backends.sqlite3",
            "NAME": DATA_DIR / "relay.sqlite3",
            "CONN_MAX_AGE": 600,
            "OPTIONS": {
                "transaction_mode": "IMMEDIATE",
                "timeout": 7,
                "init_command": "PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL",
            },
        }
    }
    CHANNEL_LAYERS = {"default": {"BACKEND": "channels.layers.InMemoryChannelLayer"}}

DEBUG = False
ALLOWED_HOSTS = ["localhost", "127.0.0.1", "[::1]", socket.gethostname()]
PUBLIC_URL = read_variable("REACH_PUBLIC_URL").rstrip("/")
if PUBLIC_URL:
    _public_url_parts = urlsplit(PUBLIC_URL)
    if _public_url_parts.scheme not in ("http", "https") or not _public_url_parts.hostname or _public_url_parts.path:
        raise ImproperlyConfigured("REACH_PUBLIC_URL must be a scheme and a host, such as https://reach.example.com.")
    ALLOWED_HOSTS.append(
        f"[{_public_url_parts.hostname}]" if ":" in _public_url_parts.hostname else _public_url_parts.hostname
    )
    CSRF_TRUSTED_ORIGINS = [PUBLIC_URL]
    SESSION_COOKIE_SECURE = CSRF_COOKIE_SECURE = _public_url_parts.scheme == "https"
# Cookies are shared across ports, and other Django projects on this host use the default names.
SESSION_COOKIE_NAME = "reach_session"
CSRF_COOKIE_NAME = "reach_csrf"

ALERT_URLS = read_variable("REACH_ALERT_URLS")
# OpenTelemetry reads the rest of its variables itself.
_exporters = read_variable("OTEL_TRACES_EXPORTER").lower().replace(" ", "").split(",")
_collector_url = read_variable("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT") or read_variable("OTEL_EXPORTER_OTLP_ENDPOINT")
EXPORTS_TRACES = read_variable("OTEL_SDK_DISABLED").lower() != "true" and (
    "otlp" in _exporters or (_exporters == [""] and bool(_collector_url))
)

INSTALLED_APPS = [
    "reach_project",
    "console",
    "protocols.a2a",
    "protocols.mcp",
    "context",
    "messaging",
    "toolbox",
    "routing",
    "registry",
    "axes",
    "django_htmx",
    "django.contrib.admin",
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.messages",
    "django.contrib.sessions",
    "django.contrib.staticfiles",
]
MIDDLEWARE = [
    "django.middleware.security.SecurityMiddleware",
    "console.middleware.PageMiddleware",
    "servestatic.middleware.ServeStaticMiddleware",
    "registry.replication.middleware.ReadYourWritesMiddleware",
    "console.deduplication.DeduplicationMiddleware",
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.common.CommonMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
    "django.middleware.clickjacking.XFrameOptionsMiddleware",
    "django_htmx.middleware.HtmxMiddleware",
    "axes.middleware.AxesMiddleware",
]
ROOT_URLCONF = "reach_project.urls"
TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "DIRS": [BASE_DIR / "templates"],
        "APP_DIRS": True,
        "OPTIONS": {
            "context_processors": [
                "django.template.context_processors.request",
                "django.contrib.auth.context_processors.auth",
                "django.contrib.messages.context_processors.messages",
            ]
        },
    }
]
STATIC_URL = "/static/"
SERVESTATIC_USE_FINDERS = True  # served from the installed packages, with no collectstatic step
LOGIN_URL = "login"
LOGIN_REDIRECT_URL = "/"
LOGOUT_REDIRECT_URL = "login"
AUTHENTICATION_BACKENDS = ["axes.backends.AxesStandaloneBackend", "django.contrib.auth.backends.ModelBackend"]
# Lock out by username and address together: behind a proxy, all users share one address.
AXES_LOCKOUT_PARAMETERS = [["username", "ip_address"]]
AXES_FAILURE_LIMIT = 5
AXES_COOLOFF_TIME = timedelta(minutes=5)
AXES_RESET_ON_SUCCESS = AXES_DISABLE_ACCESS_LOG = AXES_ENABLE_RETRY_AFTER_HEADER = True
AXES_RESET_COOL_OFF_ON_FAILURE_DURING_LOCKOUT = AXES_ENABLE_ADMIN = False
AXES_LOCKOUT_TEMPLATE = "console/locked_out.html"
AUTH_PASSWORD_VALIDATORS = [
    {"NAME": "django.contrib.auth.password_validation.MinimumLengthValidator"},
    {"NAME": "django.contrib.auth.password_validation.CommonPasswordValidator"},
]
DATA_UPLOAD_MAX_MEMORY_SIZE = MAX_BODY_BYTES
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
TIME_ZONE = "UTC"
USE_I18N = False

REST_FRAMEWORK = {
    "DEFAULT_AUTHENTICATION_CLASSES": ["registry.auth.drf.ApiKeyAuthentication"],
    "DEFAULT_PERMISSION_CLASSES": [],  # authentication already rejects a request without an API key
    "DEFAULT_SCHEMA_CLASS": "registry.api.openapi.HandlerSchema",
    "DEFAULT_RENDERER_CLASSES": ["rest_framework.renderers.JSONRenderer"],
    "DEFAULT_PARSER_CLASSES": ["rest_framework.parsers.JSONParser"],
}
SPECTACULAR_SETTINGS = {
    "TITLE": "Agent-Reach",
    "DESCRIPTION": "A relay for AI agents. The trailing slash of a path is optional.",
    "VERSION": "0.2.0",
    "OAS_VERSION": "3.1.0",
    "POSTPROCESSING_HOOKS": [],
}

LOGGING = {
    "version": 1,
    "disable_existing_loggers": False,
    "formatters": {
        "plain": {
            "class": "reach_common.log_formatter.RedactingFormatter",
            "format": "%(asctime)s %(levelname)s %(name)s: %(message)s",
        }
    },
    "handlers": {"stderr": {"class": "logging.StreamHandler", "formatter": "plain"}},
    "root": {"handlers": ["stderr"], "level": "WARNING"},
    "loggers": {"django": {"handlers": [], "level": "ERROR"}, "uvicorn": {"level": "ERROR"}},
}
