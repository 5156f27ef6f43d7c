"""API views that import and export tools."""

from functools import partial

from msgspec import Struct
from rest_framework.request import Request

from agent_reach.wire.types import StrictStruct, Url
from reach_common.db.executor import DatabaseExecutor
from reach_common.errors import ValidationError
from reach_common.services import Inject
from registry.api.base import ApiView
from registry.auth.drf import IsAdmin
from registry.replication.follower import JournalFollower
from toolbox.import_export.results import ImportResult
from toolbox.import_export.service import export_tools, import_tools
from toolbox.specs import ToolName

_executor = DatabaseExecutor("tool-import-export")  # this work can exceed the API executor's timeout


class ImportRequest(StrictStruct, frozen=True):
    """The text to import: an OpenAPI document in `openapi`, or a tool file in `yaml`."""

    openapi: str | None = None
    yaml: str | None = None
    base_url: Url | None = None
    auth: ToolName | None = None
    overwrite_edits: bool = False
    dry_run: bool = False


class ExportResponse(Struct):
    yaml: str


class ImportView(ApiView):
    permission_classes = [IsAdmin]
    follower = Inject(JournalFollower)

    async def post(self, request: Request, body: ImportRequest) -> ImportResult:
        """Create or update tools from an OpenAPI document or a tool file."""
        if body.openapi is not None and body.yaml is not None:
            raise ValidationError("yaml", "cannot be combined with openapi.")
        if (text := body.yaml if body.openapi is None else body.openapi) is None:
            raise ValidationError("openapi", "is required, unless yaml contains a tool file.")
        run_import = partial(
            import_tools,
            text,
            self.caller.actor,
            base_url=body.base_url,
            auth=body.auth,
            overwrite_edits=body.overwrite_edits,
            dry_run=body.dry_run,
        )
        result = await _executor.run_with_deadline(None, run_import)
        await self.follower.try_sync_journal()
        return result


class ExportView(ApiView):
    permission_classes = [IsAdmin]

    async def get(self, request: Request) -> ExportResponse:
        """Export all tools as a tool file, which can be imported again."""
        return ExportResponse(await _executor.run_with_deadline(None, export_tools))
