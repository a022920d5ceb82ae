"""Fixtures that start a daemon and instances with the cache's connector, and checks of what they find there."""

import itertools
import logging
import random

import pytest
from cache_daemon import Daemon
from cache_instances import CacheInstance
from connector_instances import write_model

HYBRID, MAMBA = ("full", "window"), ("full", "mamba")
SEEDS = itertools.count()


def write_weights(folder):
    """Nothing reads them, but the connector must find them."""
    folder.mkdir(exist_ok=True)
    (folder / "pytorch_model.bin").write_bytes(b"weights")
    return write_model(folder)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return write_weights(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def daemon():
    with Daemon("64M") as daemon:
        yield daemon.start()


@pytest.fixture
def start_cached(checkpoint, daemon):
    instances = []

    def start_cached(model=checkpoint, connector=None, **options):
        instances.append(CacheInstance(model, connector or daemon.connector(), **options))
        return instances[-1]

    yield start_cached
    for instance in instances:
        instance.close()


@pytest.fixture
def warnings():
    handler, messages = logging.Handler(logging.WARNING), []
    handler.emit = lambda record: messages.append(record.getMessage())
    loggers = [logging.getLogger(name) for name in ("vllm.spinlane", "spinlane")]
    for logger in loggers:
        logger.addHandler(handler)
    yield messages
    for logger in loggers:
        logger.removeHandler(handler)


def new_prompt(length):
    return random.Random(next(SEEDS)).choices(range(2, 1000), k=length)


def check_hits(writer, reader):
    prompt = new_prompt(100)
    assert writer.computes(prompt) == 100
    assert reader.computes(prompt) == 4


def check_misses(writer, reader):
    """The reader also hits what it stores itself, so it does not miss for lack of a cache."""
    prompt = new_prompt(100)
    assert writer.computes(prompt) == 100
    assert reader.computes(prompt) == 100
    reader.forget()
    assert reader.computes(prompt) == 4
    assert not reader.failures
