"""vLLM's plug-ins: a KV connector for separate prefill and decode, and a weight-transfer engine.

vLLM imports this itself, through its ``vllm.general_plugins`` entry point.
"""

from functools import cache

try:
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
    from vllm.distributed.weight_transfer.factory import (
        WeightTransferEngineFactory,
        WeightTransferTrainerFactory,
    )
except ModuleNotFoundError as error:
    error.add_note("anyrdma.vllm needs vLLM 0.36. In anyrdma's clone, run: pip install '.[vllm]'")
    raise

from ._connector import AnyRdmaConnector
from ._weights import AnyRdmaTrainerEngine, AnyRdmaTrainerInitInfo, AnyRdmaWeightTransferEngine

__all__ = [
    "AnyRdmaConnector",
    "AnyRdmaTrainerEngine",
    "AnyRdmaTrainerInitInfo",
    "AnyRdmaWeightTransferEngine",
]


@cache
def _register() -> None:
    """This is also the entry point. vLLM refuses a name that is registered twice."""
    KVConnectorFactory.register_connector("AnyRdmaConnector", __name__, "AnyRdmaConnector")
    backend = AnyRdmaTrainerInitInfo.backend
    WeightTransferEngineFactory.register_engine(backend, AnyRdmaWeightTransferEngine)
    WeightTransferTrainerFactory.register_engine(backend, AnyRdmaTrainerEngine)


_register()
