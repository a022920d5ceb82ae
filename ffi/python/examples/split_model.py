"""Splits a Hugging Face model between a prefill process and a decode process, and survives the decoder's death.

    python ffi/python/examples/split_model.py [--device cuda:0] [--nixl]

Both processes map one copy of the weights from the store. The KV cache crosses by a lease, and tokens stream back to
this process by rpc. Midway the decoder is killed, and a new one takes over. It needs torch and transformers.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import secrets
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.process import BaseProcess
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, DynamicCache, GPT2Config

import spinlane

BLOCK_TOKENS = 16
LEASE = "request-1"
PATIENCE = 120.0
# The frontend's rpc operations. Requests and replies are JSON.
PREFILLED, RESUME, TOKEN = 1, 2, 3


@dataclass(frozen=True)
class Job:
    config: Any
    prompt: list[int]
    token_count: int
    device: str
    store: str
    frontend: str
    nixl: spinlane.Nixl | None


def attach(job: Job) -> tuple[Any, spinlane.Store]:
    """A model whose weights are the store's memory."""
    store = spinlane.Store(job.store, timeout=PATIENCE)
    model: Any = store.bind(lambda: AutoModelForCausalLM.from_config(job.config))
    return model.eval(), store


@torch.inference_mode()
def next_token(model: Any, tokens: list[int], cache: Any) -> int:
    logits = model(torch.tensor([tokens], device=model.device), past_key_values=cache, use_cache=True).logits
    return int(logits[0, -1].argmax())


class Frontend:
    """A worker's connection to the first process."""

    def __init__(self, lane: spinlane.Lane, job: Job) -> None:
        self._client = lane.rpc_client(job.frontend, "frontend", max_request_bytes=1 << 16, max_reply_bytes=1 << 20)
        self._client.connect(timeout=PATIENCE).wait()

    def tell(self, op: int, **fields: object) -> Any:
        reply = self._client.call(op, json.dumps(fields).encode(), timeout=PATIENCE).wait()
        return json.loads(bytes(reply.data))


def paged_cache(lane: spinlane.Lane, shape: list[int], dtype: torch.dtype) -> tuple[torch.Tensor, spinlane.KvCache]:
    """`shape` is layers, K and V, blocks, tokens of a block, heads, and the size of a head."""
    pages = torch.zeros(shape, dtype=dtype, device=lane.device)
    return pages, lane.register([layer.unbind() for layer in pages])


def prefill(job: Job) -> None:
    model, _store = attach(job)
    cache = DynamicCache()
    first_token = next_token(model, job.prompt, cache)
    # As layers, K and V, tokens, heads and head size.
    states = torch.stack([torch.cat([layer.keys, layer.values]) for layer in cache.layers]).transpose(2, 3)
    blocks = -(-len(job.prompt) // BLOCK_TOKENS)
    shape = [*states.shape[:2], blocks, BLOCK_TOKENS, *states.shape[3:]]
    with spinlane.Lane(job.device) as lane:
        pages, registered = paged_cache(lane, shape, states.dtype)
        pages.flatten(2, 3)[:, :, : len(job.prompt)] = states
        endpoint = lane.open("nixl://127.0.0.1:0" if job.nixl else None, nixl=job.nixl)
        # One for the decoder that dies, and one for its successor.
        offer = endpoint.offer(LEASE, registered, range(blocks), readers=2, timeout=PATIENCE)
        Frontend(lane, job).tell(PREFILLED, address=endpoint.address, shape=shape, token=first_token)
        with contextlib.suppress(spinlane.PeerError):
            offer.wait()


def decode(job: Job) -> None:
    start = time.perf_counter()
    model, _store = attach(job)
    attach_seconds = time.perf_counter() - start
    with spinlane.Lane(job.device) as lane:
        frontend = Frontend(lane, job)
        state = frontend.tell(RESUME)
        pages, registered = paged_cache(lane, state["shape"], model.dtype)
        owner = lane.open(nixl=job.nixl).connect(state["address"], timeout=PATIENCE).wait()
        # Its block ids are its own: here, the owner's in reverse.
        positions = range(pages.shape[2])
        start = time.perf_counter()
        pulled = owner.pull(LEASE, registered, positions, reversed(positions), timeout=PATIENCE).wait()
        report = {
            "attach_seconds": attach_seconds,
            "pull_seconds": time.perf_counter() - start,
            "bytes": pulled.nbytes,
            "path": pulled.path,
        }

        cache = DynamicCache()
        for index, layer in enumerate(pages.flip(2).flatten(2, 3)[:, :, : len(job.prompt)].transpose(2, 3)):
            cache.update(layer[:1].contiguous(), layer[1:].contiguous(), index)
        # A successor replays its predecessor's tokens, one by one so that it rounds alike.
        *replayed, token = state["tokens"]
        for earlier in replayed:
            next_token(model, [earlier], cache)
        for _ in range(len(state["tokens"]), job.token_count):
            token = next_token(model, [token], cache)
            frontend.tell(TOKEN, token=token, report=report)
        # The owner leaves as soon as it has heard.
        with contextlib.suppress(spinlane.PeerError):
            owner.release_lease(LEASE, timeout=PATIENCE).wait()


def serve_store(path: str, device: str) -> None:
    spinlane.serve_store(path, device)


class Workers(contextlib.AbstractContextManager["Workers"]):
    """Processes that are forked from one which has imported torch already, as a serving system's are."""

    def __init__(self, modules: list[str]) -> None:
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload(["torch", "spinlane", *modules])
        self._running: list[BaseProcess] = []

    def start(self, work: Callable[..., None], *arguments: object) -> BaseProcess:
        self._running.append(self._context.Process(target=work, args=arguments, name=work.__name__, daemon=True))
        self._running[-1].start()
        return self._running[-1]

    def kill(self, process: BaseProcess) -> None:
        self._running.remove(process)
        process.kill()
        process.join()

    def check(self) -> None:
        for process in self._running:
            if process.exitcode:
                sys.exit(f"the process {process.name} has failed")

    def __exit__(self, *exception: object) -> None:
        while self._running:
            self.kill(self._running[-1])


def generate(job: Job, workers: Workers, server: spinlane.RpcServer) -> list[int]:
    """Runs the frontend, and prints how long things took."""
    workers.start(prefill, job)
    state: dict[str, Any] = {"tokens": []}
    tokens, decoder, last_report, killed_at = state["tokens"], None, None, None
    while len(tokens) < job.token_count:
        workers.check()
        if (request := server.next(timeout=0.1)) is None:
            continue
        fields = json.loads(request.payload)
        if request.op == PREFILLED:
            state.update(address=fields["address"], shape=fields["shape"])
            decoder = workers.start(decode, job)
        if request.op != RESUME:
            tokens.append(fields["token"])
        if request.op == TOKEN and fields["report"] != last_report:
            last_report = report = fields["report"]
            if killed_at is not None:
                print(f"Restart: {time.perf_counter() - killed_at:.3f} s from the kill to the next token")
            print(f"Weights: mapped into a model in {report['attach_seconds'] * 1e3:.1f} ms")
            print(f"KV cache: {report['bytes']} bytes in {report['pull_seconds'] * 1e3:.3f} ms, by {report['path']}")
        if decoder is not None and len(tokens) == job.token_count // 2 and killed_at is None:
            print(f"Killing the decoder after {len(tokens)} tokens")
            killed_at = time.perf_counter()
            workers.kill(decoder)
            workers.start(decode, job)
        request.answer(json.dumps(state if request.op == RESUME else None).encode())
    return list(tokens)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on Hugging Face, or a folder")
    parser.add_argument("--random-weights", action="store_true", help="use a seeded small GPT-2, and download nothing")
    parser.add_argument("--prompt", default="The most important thing to know about moving data between computers is")
    parser.add_argument("--tokens", type=int, default=32, help="how many to generate: from 4 to 512")
    parser.add_argument("--device", default="cpu", help="cpu or cuda:N")
    parser.add_argument("--nixl", action="store_true", help="move the KV cache by NIXL, over loopback")
    arguments = parser.parse_args()
    if not 4 <= arguments.tokens <= 512 or not arguments.prompt:
        parser.error("give a prompt, and from 4 to 512 tokens")
    device = "cuda:0" if arguments.device.lower() == "cuda" else arguments.device.lower()

    if arguments.random_weights:
        torch.manual_seed(0)
        # Large weights, so that each token depends on the whole cache.
        model = AutoModelForCausalLM.from_config(GPT2Config(n_layer=6, initializer_range=0.2))
        prompt, show = list(arguments.prompt.encode()), str
    else:
        tokenizer = AutoTokenizer.from_pretrained(arguments.model)
        model = AutoModelForCausalLM.from_pretrained(
            arguments.model, config=AutoConfig.from_pretrained(arguments.model)
        )
        prompt, show = tokenizer.encode(arguments.prompt), tokenizer.decode
    nixl = spinlane.Nixl(token=secrets.token_hex(), parameters={"UCX_NET_DEVICES": "lo"}) if arguments.nixl else None
    os.environ.setdefault("NIXL_LOG_LEVEL", "FATAL")

    with (
        tempfile.TemporaryDirectory() as folder,
        Workers([type(model).__module__, "transformers.models.auto.modeling_auto"]) as workers,
        spinlane.RpcServer(f"o1shm://{folder}/frontend", "frontend") as server,
    ):
        job = Job(model.config, prompt, arguments.tokens, device, f"{folder}/store", server.url, nixl)
        workers.start(serve_store, job.store, device)
        with spinlane.Store(job.store, "write", timeout=PATIENCE) as store:
            store.load(model.state_dict())
            store.commit()
        tokens = generate(job, workers, server)

    print(f"Text: {show(prompt + tokens)!r}")
    inputs = torch.tensor([prompt], device=device)
    settings = {"max_new_tokens": arguments.tokens, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
    expected = model.eval().to(device).generate(inputs, attention_mask=torch.ones_like(inputs), **settings)
    if expected[0, len(prompt) :].tolist() != tokens:
        sys.exit(f"A single process generates other tokens: {show(expected[0].tolist())!r}")
    print(f"All {len(tokens)} tokens equal those of a single process.")


if __name__ == "__main__":
    main()
