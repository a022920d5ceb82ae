"""A digest that tells a model's weights from those of any fine-tune, without reading them.

Neither a header nor a sample shows that one tensor has changed, and the name of a file in the hub's cache is no longer
its hash once somebody has written to it. But the kernel stamps every write with a change time that no program can set.
So a file is known by its inode and that time, and a copy of a model counts as another model.
"""

from __future__ import annotations

import functools
import hashlib
import json
import os
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

import huggingface_hub
from vllm.config import LoadConfig, ModelConfig, VllmConfig
from vllm.lora.request import LoRARequest

_DEFAULT_FORMATS = {"auto", "spinlane"}
# Any other format, such as `ipc_cache`, may take the weights from somewhere else than the model's folder.
_FILE_FORMATS = _DEFAULT_FORMATS | {
    "fastsafetensors",
    "hf",
    "instanttensor",
    "mistral",
    "pt",
    "runai_streamer",
    "safetensors",
    "sharded_state",
}
_INDEX = ".index.json"
_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".gguf", _INDEX)


class UnknownWeightsError(Exception):
    """The files do not say which weights a server has."""


def weights_digest(config: VllmConfig) -> bytes:
    """Equal in two servers only if they load the same checkpoint, and the same draft model if any.

    It covers no setting, such as the dtype, the quantisation or the model's config. It may be taken before or after
    the weights are loaded. In doubt it is this instance's alone.
    """
    try:
        if config.weight_transfer_config is not None:
            raise UnknownWeightsError("the weights may be updated")
        models = [(config.model_config, config.load_config)]
        if (speculative := config.speculative_config) and speculative.draft_model_config:
            models.append((speculative.draft_model_config, speculative.draft_load_config or config.load_config))
        return _digest([checkpoint_digest(config, model, load).hex() for model, load in models])
    except UnknownWeightsError:
        return _digest("instance", config.instance_id)


def checkpoint_digest(config: VllmConfig, model: ModelConfig, load: LoadConfig) -> bytes:
    """The digest of one model's weights. Raises `UnknownWeightsError` in doubt."""
    if load.load_format == "dummy":
        # vLLM draws them from a fixed seed, and a worker class may draw others.
        return _digest("dummy", model.model, config.parallel_config.worker_cls)
    if load.load_format not in _FILE_FORMATS or model.model_weights:
        raise UnknownWeightsError(f"the load format {load.load_format} does not read the model's own folder")
    if others := [key for key, value in vars(model.hf_config).items() if value and key.endswith("_model_id")]:
        raise UnknownWeightsError(f"the model also loads the weights of its {others[0]}")
    # vLLM names an instance after the time at which it was configured, which is before it reads any weights.
    started = config.instance_id.partition("_")[0]
    if not started.isdigit():
        raise UnknownWeightsError("the instance's id does not say when it started")
    try:
        folder = _folder(model, load)
        _check_unmoved(folder, int(started))
        files = {name: _identify(folder / name, int(started)) for name in sorted(set(_file_names(folder)))}
    except (OSError, ValueError, AttributeError) as error:
        raise UnknownWeightsError(f"the model's files cannot be read: {error!r}") from error
    if not any(name.endswith(_WEIGHTS) for name in files):
        raise UnknownWeightsError(f"{str(folder)!r} has no weights")
    # These choose among a folder's files.
    choice = load.load_format not in _DEFAULT_FORMATS and [load.load_format, load.model_loader_extra_config]
    return _digest(files, choice)


def adapter_digest(config: VllmConfig, lora: LoRARequest, since_ns: int) -> bytes | None:
    """The digest of a LoRA adapter, or None if its files are not there or have changed since that time."""
    folder = Path(os.path.expanduser(lora.lora_path))
    try:
        if not folder.is_dir():
            folder = Path(huggingface_hub.snapshot_download(lora.lora_path, local_files_only=True, ignore_patterns="*"))
        _check_unmoved(folder, since_ns)
        files = {path.name: _identify(path, since_ns) for path in folder.glob("adapter_*")}
    except (OSError, ValueError, UnknownWeightsError):
        return None
    # Some settings make vLLM apply only a part of an adapter.
    settings = {name: value for name, value in asdict(config.lora_config).items() if not name.startswith("max_")}
    return _digest(files, lora.is_3d_lora_weight, settings) if files else None


def _digest(*facts: object) -> bytes:
    return hashlib.sha256(json.dumps(facts, sort_keys=True, default=str).encode()).digest()


def _folder(model: ModelConfig, load: LoadConfig) -> Path:
    if os.path.isdir(model.model):
        return Path(model.model)
    snapshot = huggingface_hub.snapshot_download(
        model.model, revision=model.revision, cache_dir=load.download_dir, local_files_only=True, ignore_patterns="*"
    )
    return Path(snapshot)


def _file_names(folder: Path) -> Iterator[str]:
    """All that vLLM might load. Tokenizers and logs come and go without changing the weights."""
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        for name in names:
            path = os.path.join(parent, name)
            if name.endswith(_WEIGHTS) or ("quant" in name and name.endswith(".json")):
                yield os.path.relpath(path, folder)
            if name.endswith(_INDEX):
                # An index may name files anywhere, and the hub's cache may lack them.
                listed = set(json.loads(Path(path).read_bytes()).get("weight_map", {}).values())
                shards = (os.path.join(parent, shard) for shard in listed)
                yield from (os.path.relpath(shard, folder) for shard in shards if os.path.exists(shard))


def _check_unmoved(folder: Path, started_ns: int) -> None:
    """Old files may have come to this path after the server read others there."""
    for part in (folder.absolute(), *folder.absolute().parents):
        status = part.lstat()
        # A new entry sets both of a folder's times, and a move only its change time.
        if status.st_ctime_ns >= started_ns and (part.is_symlink() or status.st_ctime_ns != status.st_mtime_ns):
            raise UnknownWeightsError(f"{str(part)!r} has been replaced since the server started")


def _identify(path: Path, started_ns: int) -> object:
    file, link = path.stat(), path.lstat()
    # The hub links to a file once it has all of it, and a download is the one change that comes before the loading.
    is_download = path.is_symlink() and path.resolve().parent.name == "blobs" and file.st_ctime_ns <= link.st_ctime_ns
    if max(file.st_ctime_ns, link.st_ctime_ns) >= started_ns and not is_download:
        raise UnknownWeightsError(f"{str(path)!r} has changed since the server started")
    # The device's number is left out, since it changes from one mount to the next.
    identity = file.st_ino, file.st_size, file.st_mtime_ns, file.st_ctime_ns
    # Images and object stores make up inodes, and times of whole seconds.
    return identity if file.st_ctime_ns % 1_000_000_000 else _hash_contents(path, identity, started_ns)


@functools.cache
def _hash_contents(path: Path, _identity: tuple[int, ...], _started_ns: int) -> str:
    """The other arguments keep the result to one version of the file, and to one start."""
    contents = hashlib.sha256()
    with path.open("rb") as opened:
        while chunk := opened.read(1 << 20):
            contents.update(chunk)
    return contents.hexdigest()
