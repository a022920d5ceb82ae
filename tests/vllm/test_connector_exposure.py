"""When the connector turns NIXL on, what it listens on, and which hosts a decoder connects to."""

import socket
from functools import partial

import psutil
import pytest
from connector_instances import LAYERS, run_until
from hand_overs import PREFILL, check_fails, hand_over, new_prompt, prefill

import spinlane.vllm
from spinlane.vllm._params import Params, Stage, prompt_digest

pytest_plugins = ["hand_overs"]


def listeners():
    return {each.laddr for each in psutil.Process().net_connections("tcp") if each.status == psutil.CONN_LISTEN}


def test_a_decoder_with_no_settings_opens_no_port_and_reaches_an_address_on_its_host(start):
    prefiller = start("kv_producer", settings={"address": "127.0.0.1"})
    before = listeners()
    hand_over(prefiller, start("kv_consumer"), new_prompt(40))
    assert before and listeners() == before


@pytest.mark.parametrize(
    ("role", "settings", "has_nixl"),
    [
        ("kv_consumer", {}, True),
        ("kv_consumer", {"allowed_hosts": ["LocalHost", "127.0.0.0/8"]}, False),
        ("kv_producer", {}, False),
    ],
)
def test_a_token_turns_nixl_on_in_a_decoder_that_may_leave_its_host(start, monkeypatch, role, settings, has_nixl):
    monkeypatch.setenv("SPINLANE_TOKEN", "a secret")
    before = listeners()
    start(role, settings=settings)
    assert bool(listeners() - before) == has_nixl


def test_a_loopback_address_lets_a_worker_with_both_roles_dial_no_other_host(start, monkeypatch):
    monkeypatch.delenv("UCX_NET_DEVICES")
    before = listeners()
    both, prefiller = start("kv_both", settings={"address": "127.0.0.1"}), start("kv_producer")
    assert {address.ip for address in listeners() - before} == {"127.0.0.1"}
    endpoints = both.ranks[0].connector._worker._endpoints
    with pytest.raises(spinlane.Error) as refusal:
        endpoints.pulling.connect("nixl://127.0.0.1:9", timeout=1).wait()
    assert refusal.value.kind == "Unavailable"
    hand_over(prefiller, both, new_prompt(40))


def test_a_decoder_without_the_prefillers_token_is_refused(start, monkeypatch):
    decoder = start("kv_consumer")
    monkeypatch.setenv("SPINLANE_TOKEN", "a secret")
    prefiller = start("kv_producer", settings={"address": "127.0.0.1"})
    check_fails(decoder, new_prompt(100), prefill(prefiller, new_prompt(100)), "PermissionDenied")


def test_a_token_needs_no_nixl_but_other_hosts_do(pair, start, monkeypatch):
    # A process that has loaded NIXL keeps it, but a backend that is missing fails in the same way.
    monkeypatch.setattr(spinlane, "Nixl", partial(spinlane.Nixl, backend="MISSING"))
    monkeypatch.setenv("SPINLANE_TOKEN", "a secret")
    hand_over(*pair(), new_prompt(40))
    with pytest.raises(spinlane.Error, match="MISSING"):
        start("kv_consumer", settings={"allowed_hosts": ["prefill-3"]})


def test_a_host_that_says_nothing_fails_the_load_before_the_dial_is_given_up(pair):
    prefiller, decoder = pair()
    result = prefiller.add(new_prompt(100), PREFILL)
    run_until(lambda: result.is_finished, prefiller)
    real = Params.parse(result.params)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        stages = (Stage(0, LAYERS - 1, (f"auto://127.0.0.1:{silent.getsockname()[1]}",)),)
        made = Params.new(prompt_digest(result.request), real.fingerprint, real.tokens, real.lease_seconds, stages)
        check_fails(decoder, new_prompt(100), made.to_dict(), "TimedOut")


def test_one_host_needs_no_nixl(pair, monkeypatch):
    monkeypatch.delattr(spinlane, "Nixl")
    hand_over(*pair(settings={"allowed_hosts": ["127.0.0.1"]}), new_prompt(40))


def test_a_decoder_connects_only_to_allowed_hosts(pair):
    prefiller, decoder = pair(decoder={"settings": {"allowed_hosts": ["127.0.0.2", "prefill-3"]}})
    check_fails(decoder, new_prompt(100), prefill(prefiller, new_prompt(100)), "PermissionDenied")
    prefiller.step()
    assert prefiller.open_leases == 1


@pytest.mark.parametrize("address", [None, "127.0.0.1"])
@pytest.mark.parametrize("allowed_hosts", [None, ["127.0.0.1", "prefill-3"]])
def test_both_roles_work_with_nixl_for_either(start, address, allowed_hosts):
    one = start("kv_both", settings={"address": address, "allowed_hosts": allowed_hosts})
    other = start("kv_both")
    hand_over(one, other, new_prompt(40))
    hand_over(other, one, new_prompt(50))
