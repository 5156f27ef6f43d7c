"""Interpreter exit, forks, and a relay that is suspended."""

import signal
from urllib.parse import urlsplit

from agent_reach.provider import registration
from tests.support.client_library.client_fixtures import get_statistics, is_registered, list_agent_ids
from tests.support.polling import wait_until
from tests.support.ports import is_listening
from tests.support.stubs.handlers import register_handler


def test_exit_finishes_a_call_that_needs_another_local_endpoint(admin, capability, start_program, thread_pool):
    inner_capability = admin.create_capability()
    code = f"""
        import threading

        is_exiting = threading.Event()

        def call_inner(payload):
            print("started")
            is_exiting.wait()
            sys.stdin.readline()
            return reach("{inner_capability}", payload)

        register(AgentEndpoint("{capability}", ["{capability}"]), handler=call_inner).wait_ready()
        register(AgentEndpoint("{inner_capability}", ["{inner_capability}"]), handler=len).wait_ready()
        print(sorted({{"django", "aiokafka", "jsonschema_rs"}} & sys.modules.keys()))
        input()
        is_exiting.set()
    """
    process = start_program(admin, code, AGENT_REACH_URL=admin.url.replace("127.0.0.1", "localhost"))
    assert process.stdout.readline() == "[]\n"  # a plain agent imports none of them
    call = thread_pool.submit(admin.reach, capability, "four")
    assert process.stdout.readline() == "started\n"
    print(file=process.stdin, flush=True)  # the main thread reads this and exits
    wait_until(lambda: admin.reach(inner_capability, "").status == 503)
    assert process.communicate("\n", 30) == ("", "")
    assert call.result()["result"] == 4
    assert not is_registered(admin, capability)
    assert not is_registered(admin, inner_capability)


def test_forked_child_does_not_affect_its_parents_registration(admin, shared_deployment, capability, start_program):
    code = f"""
        handle = register(AgentEndpoint("{capability}", ["{capability}"]), handler=lambda _: os.getpid()).wait_ready()
        reach("{capability}", 1, channels=["http"])
        if not (child_pid := os.fork()):
            print(reach("{capability}", 1) == os.getpid())
            print(reach("{capability}", 1, channels=["http"]) == os.getppid())
            register(AgentEndpoint(capabilities=["{capability}"]), handler=len).wait_ready()
            sys.exit()
        os.waitpid(child_pid, 0)
        print(handle.endpoint.health_check_url)
        input()
        if not os.fork():
            os.read(0, 1)
            os._exit(0)
        handle.close()
        print("closed")
    """
    process = start_program(admin, code)
    assert process.stdout.readline() == "True\n"
    assert process.stdout.readline() == "True\n"
    port = urlsplit(process.stdout.readline().strip()).port
    assert admin.reach(capability).assert_ok()["result"] == process.pid
    wait_until(lambda: get_statistics(shared_deployment, admin, capability).get("count") == 4)
    print(file=process.stdin, flush=True)
    assert process.stdout.readline() == "closed\n"
    wait_until(lambda: not is_listening(port))  # although the second child runs until its stdin is closed
    assert process.communicate(timeout=30)[1] == ""


def test_forked_child_generates_its_own_call_ids(admin, capability, start_program):
    code = f"""
        endpoint = AgentEndpoint(capabilities=["{capability}"], supported_channels=["in_process"])
        register(endpoint, handler=lambda _: current_call().id).wait_ready()
        if os.fork():
            os.wait()
        print(reach("{capability}", None))
    """
    child_call_id, parent_call_id = start_program(admin, code).communicate(timeout=30)[0].split()
    assert child_call_id != parent_call_id


def test_forked_child_refreshes_expired_grants_before_its_first_call(admin, capability, start_program):
    api = admin.create_api_key(provides=[capability], reaches=[capability])
    code = f"""
        from agent_reach.local_dispatch import call, endpoint

        register(AgentEndpoint(capabilities=["{capability}"]), handler=len).wait_ready()
        if os.fork():
            os.wait()
            sys.exit()
        endpoint.MAX_SNAPSHOT_AGE_SECONDS, call.REFRESH_TIMEOUT_SECONDS = 0, 15
        print("forked")
        input()
        try:
            print(reach("{capability}", "abc"))
        except ReachError as error:
            print(error.code)
    """
    process = start_program(api, code)
    assert process.stdout.readline() == "forked\n"
    admin.delete(f"/api/keys/{api.key_id}").assert_ok()
    assert process.communicate("\n", 30)[0] == "unauthenticated\n"


def test_multiprocessing_worker_has_no_current_call_and_deregisters(admin, capability, start_program):
    code = f"""
        import multiprocessing

        def run_worker():
            register(AgentEndpoint(capabilities=["{capability}"]), handler=len).wait_ready()
            print(current_call())

        def fork_worker(payload):
            worker = multiprocessing.get_context("fork").Process(target=run_worker)
            worker.start()
            worker.join()

        handle = register(AgentEndpoint("{capability}", ["{capability}"]), handler=fork_worker)
        fork_worker(None)  # while the registration is starting
        handle.wait_ready()
        reach("{capability}", None)
        input()
    """
    process = start_program(admin, code)
    assert process.stdout.readline() == "None\n"
    assert process.stdout.readline() == "None\n"
    wait_until(lambda: list_agent_ids(admin, capabilities=[capability]) == {capability})


def test_close_is_bounded_while_the_relay_is_suspended(admin, capability, blocking_handler, thread_pool, monkeypatch):
    monkeypatch.setattr(registration, "DEREGISTRATION_TIMEOUT_SECONDS", 0.2)
    handle = register_handler(admin, capability, blocking_handler)
    thread_pool.submit(admin.reach, capability, timeout_ms=600_000)
    assert blocking_handler.started.wait(30)
    admin.process.send_signal(signal.SIGSTOP)
    try:
        thread_pool.submit(handle.close, timeout=0.2).result(30)
    finally:
        admin.process.send_signal(signal.SIGCONT)
    assert not is_listening(urlsplit(handle.endpoint.health_check_url).port)
