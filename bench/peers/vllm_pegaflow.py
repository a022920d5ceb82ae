"""PegaFlow 0.25's connector for vllm_cache.py. It fails on vLLM 0.35, which has dropped the names that this puts back.

They are right only for a model with full attention in every layer.
"""

import importlib

from vllm.v1 import kv_cache_interface
from vllm.v1.core.sched.output import CachedRequestData

kv_cache_interface.FullAttentionSpec = kv_cache_interface.AttentionSpec
kv_cache_interface.SlidingWindowSpec = kv_cache_interface.UniformTypeKVCacheSpecs = type("Absent", (), {})
kv_cache_interface.KVCacheGroup.kv_cache_spec = property(lambda group: next(iter(group.kv_cache_specs.values())))
# A request that resumes now comes as a new one.
CachedRequestData.resumed_req_ids = frozenset()

PegaKVConnector = importlib.import_module("pegaflow.connector").PegaKVConnector
