import subprocess
import sys

from tests.support.environment import REPOSITORY_ROOT, get_clean_environment

PROGRAM = """
import sys
import reach_project.asgi
from toolbox.definition import ToolDefinition

for values in (
    {"protocol": "grpc", "method": "shop.Orders/Place"},
    {"protocol": "soap", "operation": "place"},
    {"protocol": "sql", "statement": "SELECT 1"},
    {"protocol": "graphql", "operation": "{ a }"},
):
    ToolDefinition({"name": "t", "endpoint": "http://127.0.0.1:1/", **values})
print(*sys.modules)
"""


def test_relay_with_unused_tools_imports_no_protocol_library(tmp_path):
    environment = get_clean_environment() | {"REACH_DATA_DIR": str(tmp_path)}
    output = subprocess.check_output([sys.executable, "-c", PROGRAM], env=environment, cwd=REPOSITORY_ROOT, text=True)
    module_names = set(output.split())
    assert "toolbox.adapters.grpc.adapter" in module_names
    assert module_names & {"grpc", "zeep", "sqlalchemy", "graphql"} == set()
