"""Reads the examples in the manual, so that tests can run them."""

import os
import re
import subprocess

from tests.support.environment import BIN_DIRECTORY, REPOSITORY_ROOT


def read_code_blocks(page, language, heading=""):
    """Return the fenced blocks in `language` on `page`, such as "docs/mcp.md". With `heading`, those after it."""
    text = (REPOSITORY_ROOT / page).read_text()
    if heading:
        text = text[text.index(f"# {heading}\n") :]
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def run_shell_script(deployment, script, *search_directories, **variables):
    """Run `script` in the deployment's directory and environment, with the product's commands on the PATH."""
    search_path = os.pathsep.join(map(str, [BIN_DIRECTORY, *search_directories, os.environ["PATH"]]))
    environment = deployment.environment | {"PATH": search_path} | variables
    return subprocess.run(
        ["sh", "-ec", script], env=environment, cwd=deployment.directory, capture_output=True, text=True, timeout=120
    )
