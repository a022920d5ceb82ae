"""`--load-format spinlane`: the first server puts its weights into the store, and every server maps them from there."""


def _register() -> None:
    from vllm.model_executor.model_loader import register_model_loader

    from ._loader import FORMAT, SpinlaneLoader

    register_model_loader(FORMAT)(SpinlaneLoader)
