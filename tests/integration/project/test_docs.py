"""The examples of relay.yaml, the error codes and the links in the manual."""

import re

import pytest

from agent_reach.wire.policy import Policy as PolicyValues
from agent_reach.wire.types import HTTP_STATUS_BY_CODE
from registry import config
from registry.actions.apply_config import apply_file
from registry.models import Capability, Policy, Settings
from tests.support.docs import read_code_blocks
from tests.support.environment import REPOSITORY_ROOT

PAGES = sorted(
    [*REPOSITORY_ROOT.glob("*.md"), *REPOSITORY_ROOT.glob("docs/*.md"), REPOSITORY_ROOT / "examples/README.md"]
)


@pytest.mark.parametrize("page", ["adapters", "channels", "context", "mcp"])
def test_yaml_examples_are_valid(deployment, page):
    examples = read_code_blocks(f"docs/{page}.md", "yaml")
    assert examples
    for example in examples:
        apply_file(deployment.write_config(f"tools:\n{example}" if example.startswith("-") else example))


def test_configuration_page_shows_the_defaults(deployment):
    apply_file(deployment.write_config(read_code_blocks("docs/configuration.md", "yaml")[0]))
    assert Settings.load_current() == config.Settings()
    assert Policy.load_relay_wide().merge_over(Policy()) == PolicyValues()


def test_configuration_example_is_valid(deployment):
    _, example = read_code_blocks("docs/configuration.md", "yaml")
    apply_file(deployment.write_config(example))
    assert Capability.objects.get(name="retrieval").idempotent


def test_every_error_code_is_documented():
    page = (REPOSITORY_ROOT / "docs/calling.md").read_text()
    assert [
        code for code, status in HTTP_STATUS_BY_CODE.items() if not re.search(rf"\| .*{status}.* \| .*`{code}`", page)
    ] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(REPOSITORY_ROOT)))
def test_links_are_valid(page):
    for target, anchor in re.findall(r"]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target_path = page.parent / target if target else page
        assert target_path.exists(), target
        if anchor:
            headings = re.findall("^#+ (.*)", target_path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
