"""The relay.yaml files that the Compose deployment uses."""

import re

from registry.actions.apply_config import apply_file
from tests.support.docs import read_code_blocks
from tests.support.environment import REPOSITORY_ROOT


def test_example_file_changes_nothing(db):
    assert apply_file(REPOSITORY_ROOT / "relay.yaml", dry_run=True).entries == []


def test_example_file_is_valid_when_uncommented(deployment):
    examples = "##" + (REPOSITORY_ROOT / "relay.yaml").read_text().split("##", 1)[1]
    path = deployment.write_config(re.sub("^# ", "", examples, flags=re.MULTILINE))
    assert "retrieval" in {entry.subject for entry in apply_file(path, dry_run=True).entries}


def test_documented_kafka_channels_are_valid(deployment):
    example = next(block for block in read_code_blocks("docs/deploying.md", "yaml") if block.startswith("channels:"))
    assert "kafka://kafka:9092" in example
    assert apply_file(deployment.write_config(example), dry_run=True).entries
