"""Torch modules whose weights are the store's."""

import re
from pathlib import Path

import pytest
import torch
import transformers
from helpers import DEVICES, fails, publish, spinlane_store, stored_bytes
from huggingface_hub import hf_hub_download
from torch import nn

import spinlane

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


class Model(nn.Module):
    """It ties weights, and writes a parameter, two buffers that overlap, and BatchNorm's."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(50, 8)
        self.renormalised = nn.Embedding(50, 8, max_norm=0.5)
        self.norm = nn.BatchNorm1d(8)
        self.head = nn.Linear(8, 50, bias=False)
        self.head.weight = self.embedding.weight
        self.calls = nn.Parameter(torch.zeros(()), requires_grad=False)
        self.register_buffer("history", torch.zeros(2, 8))
        self.register_buffer("latest", self.history[1])
        self.register_buffer("table", torch.randn(8))
        self.register_buffer("unsaved", torch.arange(8.0), persistent=False)

    def forward(self, tokens):
        self.calls.add_(1)
        self.latest.add_(1)
        hidden = self.embedding(tokens) + self.renormalised(tokens) + self.history[1] + self.table + self.unsaved
        return self.head(self.norm(hidden) + hidden) * self.calls


def in_store(module, store_tensors):
    """The names of the module's tensors that lie among these."""
    places = {tensor.data_ptr() for tensor in store_tensors.values()}
    return {name for name, tensor in module.state_dict().items() if tensor.data_ptr() in places}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("make", [Model, lambda: Model], ids=["built", "function"])
def test_a_bound_module_shares_its_parameters_and_owns_what_it_writes(serve_store, monkeypatch, device, make):
    path, original, tokens = serve_store(device), Model().to(device), torch.arange(4, device=device)
    original.latest = original.history[1]
    publish(path, original.state_dict())
    store = spinlane.Store(path)
    state = store.state_dict()
    monkeypatch.setattr(store, "state_dict", lambda: state)
    model = store.bind(make(), private="calls", shared=["tab*"])

    assert in_store(model, state) == {"embedding.weight", "head.weight", "norm.weight", "norm.bias", "table"}
    assert model.head.weight is model.embedding.weight and model.head.weight.requires_grad
    assert list(model.state_dict()) == list(original.state_dict())
    for _ in range(2):
        assert torch.equal(model(tokens), original(tokens))
        store.sleep()
        store.wake()
    assert state["calls"] == 0 and not state["history"].any() and model.history[1].sum() == 16


@pytest.mark.parametrize("device", DEVICES)
def test_a_module_that_wakes_on_a_newer_commit_has_all_of_it(serve_store, device):
    path, old, new = serve_store(device, keep_last_commit=True), Model().eval(), Model().to(device).eval()
    new.latest, tokens = new.history[1], torch.arange(4, device=device)
    publish(path, old.state_dict())
    store = spinlane.Store(path)
    model = store.bind(Model, private="calls").eval()
    before = model(tokens)
    publish(path, new.state_dict())
    store.sleep()
    store.wake()
    assert torch.equal(after := model(tokens), new(tokens)) and not torch.equal(after, before)


def test_ties_are_restored_unless_the_store_has_two_tensors(serve_store):
    path, saved = serve_store(), Model().state_dict()
    weight = saved.pop("head.weight")
    for head, is_tied in [({}, True), ({"head.weight": weight}, True), ({"head.weight": weight.clone()}, False)]:
        publish(path, saved | head)
        model = spinlane.Store(path).bind(Model)
        assert (model.head.weight is model.embedding.weight) == is_tied
        assert torch.equal(model.head.weight, head.get("head.weight", weight))


def test_a_function_builds_no_parameters_and_spoils_none_that_it_is_given(serve_store):
    path, given = serve_store(), nn.Parameter(torch.zeros(4, 4))
    publish(path, {"0.weight": torch.eye(4)})

    def build():
        layers = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False))
        assert layers[0].weight.is_meta
        layers[0].weight = layers[1].weight = given
        return layers

    assert torch.equal(spinlane.Store(path).bind(build)(torch.ones(4)), torch.ones(4))
    assert not given.any() and not nn.Linear(1, 1).weight.is_meta


def test_a_module_that_does_not_fit_is_refused_by_name(serve_store):
    path, saved = serve_store(), Model().state_dict()
    publish(path, saved)
    with spinlane.Store(path) as store:
        with torch.device("meta"):
            hollow = Model()
        with fails("InvalidArgument", "'unsaved'.* meta device"):
            store.bind(hollow)
        with fails("InvalidArgument", r"matches 'call\.\*'"):
            store.bind(Model, private=["call.*"])
        with fails("Mismatch", "lacks the module's 'weight', 'bias', and has 'calls'"):
            store.bind(nn.Linear(1, 1))
        with fails("Mismatch", "(?s)another model.*head.weight"):
            store.bind(nn.ModuleDict({"head": nn.Linear(8, 51, bias=False)}))
        with pytest.warns(RuntimeWarning, match="does not use the store's 'calls'.* more"):
            store.bind(nn.ModuleDict({"norm": nn.BatchNorm1d(8)}))


def test_a_checkpoint_fits_its_model_with_and_without_the_head(serve_store):
    path, config = serve_store(), transformers.GPT2Config(n_layer=1, n_embd=24, vocab_size=50)
    whole = transformers.GPT2LMHeadModel(config)
    publish(path, whole.transformer.state_dict())
    assert torch.equal(spinlane.Store(path).bind(lambda: type(whole)(config)).lm_head.weight, whole.lm_head.weight)
    publish(path, whole.state_dict())
    with pytest.warns(RuntimeWarning, match="does not use the store's 'lm_head.weight'$"):
        base = spinlane.Store(path).bind(lambda: transformers.GPT2Model(config))
    assert torch.equal(base.wte.weight, whole.lm_head.weight)


def assert_parameters_are_the_stores(model):
    """They lie in its mappings, of which the process has copied no page."""
    ranges = []
    for mapping in re.split(r"\n(?=\w+-\w+ )", Path("/proc/self/smaps").read_text()):
        if "memfd:spinlane-store" in mapping and re.search(r"Anonymous: +0 kB", mapping):
            ranges.append(range(*(int(address, 16) for address in mapping.split()[0].split("-"))))
    for name, parameter in model.named_parameters():
        assert any(parameter.data_ptr() in addresses for addresses in ranges), name


TOKENS = torch.tensor([[5, 60, 700, 8000]])
IMAGE = torch.rand(1, 3, 64, 64, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("name", "inputs"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", {"input_ids": TOKENS}),
        ("distilbert/distilgpt2", {"input_ids": TOKENS}),
        ("google-t5/t5-small", {"input_ids": TOKENS, "decoder_input_ids": TOKENS}),
        ("microsoft/resnet-50", {"pixel_values": IMAGE}),
    ],
    ids=["SmolLM2", "distilgpt2", "t5", "resnet"],
)
@torch.no_grad()
def test_a_real_model_gives_its_usual_outputs_in_no_more_memory_than_its_own(serve_store, name, inputs):
    file, config = Path(hf_hub_download(name, "model.safetensors")), transformers.AutoConfig.from_pretrained(name)
    folder, path = file.parent, serve_store()
    architecture = getattr(transformers, config.architectures[0])
    original = architecture.from_pretrained(folder)

    def check(model):
        assert torch.equal(model.eval()(**inputs).logits, original(**inputs).logits)
        assert len(list(model.parameters())) == len(list(original.parameters()))
        assert_parameters_are_the_stores(model)

    spinlane_store("load", folder, "--socket", path)
    assert stored_bytes(path) < 1.001 * file.stat().st_size
    with spinlane.Store(path) as store:
        check(store.bind(lambda: architecture(config)))
        check(architecture.from_pretrained(None, config=config, state_dict=store.state_dict()))

    publish(path, original.to(memory_format=torch.channels_last).state_dict())
    assert stored_bytes(path) < 1.001 * sum(tensor.nbytes for tensor in [*original.parameters(), *original.buffers()])
    check(spinlane.Store(path).bind(lambda: architecture(config)))


@pytest.mark.gpu
@torch.no_grad()
def test_a_language_model_on_a_gpu_takes_no_memory_for_its_parameters(serve_store):
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 2, "num_attention_heads": 8}
    config = transformers.LlamaConfig(**sizes, tie_word_embeddings=True)
    path, original = serve_store("cuda:0"), transformers.LlamaForCausalLM(config).cuda().eval()
    publish(path, original.state_dict())
    allocated = torch.cuda.memory_allocated()
    model = spinlane.Store(path).bind(lambda: transformers.LlamaForCausalLM(config)).eval()
    assert torch.cuda.memory_allocated() - allocated < 1 << 16
    assert torch.equal(model(TOKENS.cuda()).logits, original(TOKENS.cuda()).logits)
