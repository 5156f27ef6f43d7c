"""A subscription that takes its name from its function is never shared with another function."""

import subprocess
import sys
import textwrap

import pytest

from tests.support.client_library.python_programs import build_client_environment

PROGRAM = """
from agent_reach import InvalidRequest, subscribe
{imports}

@subscribe("{topic}"{arguments})
{decorator}
def on_order(message):
    pass  # {comment}

try:
    on_order.wait_ready()
    print("ready")
except InvalidRequest as error:
    print(error)
"""


@pytest.fixture
def subscriber(admin):
    return admin.create_api_key(subscribes=["*"])


@pytest.fixture
def run_python(subscriber, tmp_path):
    def run_python(*arguments, directory="."):
        options = {"env": build_client_environment(subscriber), "cwd": tmp_path / directory}
        return subprocess.check_output([sys.executable, *arguments], text=True, timeout=60, **options).strip()

    return run_python


@pytest.fixture
def write_program(tmp_path, topic):
    def write_program(path, comment="", arguments="", imports="", decorator=""):
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        fields = {"comment": comment, "arguments": arguments, "imports": imports, "decorator": decorator}
        (tmp_path / path).write_text(PROGRAM.format(topic=topic, **fields))
        return path

    return write_program


def test_second_module_in_one_process_is_rejected(run_python, write_program):
    write_program("billing.py")
    write_program("shipping.py")
    code = """
        import agent_reach, billing
        try:
            import shipping
        except agent_reach.InvalidRequest as error:
            print(error)
    """
    first_line, second_line = run_python("-c", textwrap.dedent(code)).splitlines()
    assert first_line == "ready"
    assert "name=" in second_line


def test_second_script_is_rejected_with_the_name_of_the_first(run_python, write_program):
    assert run_python(write_program("billing.py")) == "ready"
    output = run_python(write_program("shipping.py"))
    assert "billing.on_order" in output
    assert "name=" in output


def test_scripts_with_one_file_name_are_distinguished(run_python, write_program):
    assert run_python(write_program("billing/main.py", comment="bills")) == "ready"
    assert "name=" in run_python(write_program("shipping/main.py", comment="ships"))


def test_inline_programs_are_distinguished_by_source(run_python, write_program, tmp_path):
    billing, shipping = ((tmp_path / write_program("source", comment=name)).read_text() for name in ("bills", "ships"))
    assert run_python("-c", billing, "replica-1") == "ready"
    assert "name=" in run_python("-c", shipping)
    assert run_python("-c", billing) == "ready"


def test_handlers_behind_one_decorator_are_distinguished(run_python, write_program, tmp_path):
    (tmp_path / "tracing.py").write_text("def trace(f):\n    def wrapper(m):\n        f(m)\n    return wrapper\n")
    options = {"imports": "from tracing import trace", "decorator": "@trace"}
    assert run_python(write_program("billing.py", **options)) == "ready"
    assert "name=" in run_python(write_program("shipping.py", **options))


@pytest.mark.parametrize(
    ("first_path", "second_path", "second_comment"),
    [
        pytest.param("host_a/main.py", "host_b/main.py", "", id="copy"),
        pytest.param("main.py", "main.py", "edited", id="edit"),
        pytest.param("20270101120000/main.py", "20270108093000/main.py", "edited", id="new release directory"),
    ],
)
def test_replica_shares_the_subscription(
    run_python, write_program, subscriber, first_path, second_path, second_comment
):
    assert run_python(write_program(first_path)) == "ready"
    assert run_python(write_program(second_path, comment=second_comment)) == "ready"
    assert subscriber.get("/api/subscriptions")["count"] == 1


def test_package_module_is_the_same_handler_however_it_is_started(run_python, write_program):
    write_program("blue/shop/billing.py")
    write_program("green/shop/billing.py", comment="edited")
    assert run_python("-m", "shop.billing", directory="blue") == "ready"
    assert run_python("-c", "import shop.billing", directory="green") == "ready"
    assert run_python("blue/shop/billing.py") == "ready"


def test_explicit_name_shares_without_displacing_the_first_handler(run_python, write_program):
    assert run_python(write_program("billing.py")) == "ready"
    assert run_python(write_program("shipping.py", arguments=', name="on_order"')) == "ready"
    assert run_python("billing.py") == "ready"
