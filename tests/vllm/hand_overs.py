"""Fixtures that start prefillers and decoders without a model, and the steps of a hand-over between them."""

import random

import pytest
from connector_instances import Instance, run_until, run_until_idle, write_model
from vllm.v1.request import RequestStatus

PREFILL = {"do_remote_decode": True}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def start(tiny, monkeypatch):
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")
    monkeypatch.delenv("SPINLANE_TOKEN", raising=False)
    instances = []

    def start(role, model=tiny, **options):
        instances.append(Instance(model, role, **options))
        return instances[-1]

    yield start
    for instance in instances:
        instance.close()


@pytest.fixture
def pair(start):
    def pair(prefiller=None, decoder=None, **both):
        return start("kv_producer", **both | (prefiller or {})), start("kv_consumer", **both | (decoder or {}))

    return pair


def new_prompt(length, seed=0):
    return random.Random(f"{length}/{seed}").choices(range(2, 1000), k=length)


def prefill(prefiller, prompt, **options):
    result = prefiller.add(prompt, PREFILL, **options)
    run_until(lambda: result.is_finished, prefiller)
    return result.params


def check_pulled(result):
    """The forward pass has checked the KV. This checks that the decoder did not compute it."""
    assert result.request.status == RequestStatus.FINISHED_LENGTH_CAPPED
    assert result.computed_tokens == result.request.max_tokens


def hand_over(prefiller, decoder, *prompts):
    results = [decoder.add(prompt, prefill(prefiller, prompt), max_tokens=3) for prompt in prompts]
    run_until_idle(prefiller, decoder)
    for result in results:
        check_pulled(result)
    assert not prefiller.failures and not decoder.failures


def check_fails(decoder, prompt, params, *kinds, **options):
    result = decoder.add(prompt, params, **options)
    run_until_idle(decoder)
    assert result.request.status == RequestStatus.FINISHED_ERROR and result.computed_tokens == 0
    assert len(decoder.failures) == len(decoder.ranks)
    assert all(operation == "pull" and kind in kinds for operation, kind in decoder.failures)
    decoder.failures.clear()
