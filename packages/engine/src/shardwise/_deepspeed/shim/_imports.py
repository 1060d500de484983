"""Answer `import deepspeed.x` with `shardwise.x`, or with an error that names what is missing."""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import CodeType, FrameType, MappingProxyType, ModuleType
from typing import Any

# These exist only for other libraries' sake, so they are kept out of Shardwise's own names.
_SHIM_ONLY = ("checkpoint", "launcher")
# The first word here that a missing path contains names its feature.
_FEATURES = MappingProxyType(
    {
        word: feature
        for feature, words in {
            "pipeline parallelism": "pipe PipelineModule PipelineEngine",
            "sequence parallelism": "sequence sequence_parallel",
            "tensor parallelism": "tp_model_init tensor_parallel module_inject",
            "inference engine": "inference init_inference InferenceEngine model_implementations",
            "hybrid engine": "hybrid_engine DeepSpeedHybridEngine",
            "mixture-of-experts layers": "moe",
            "registry of process groups": "groups",
            "transformer kernels": "transformer DeepSpeedTransformerLayer DeepSpeedTransformerConfig",
            "sparse attention": "sparse_attention",
            "kernel builders": "op_builder",
            "compression and quantization": "compression quantizer fp_quantizer linear",
            "1-bit optimizers": "onebit",
            "FLOPs profiler": "profiling",
            "autotuner": "autotuning",
            "elastic batch sizes": "elasticity",
            "curriculum learning": "data_pipeline",
        }.items()
        for word in words.split()
    }
)


def install() -> None:
    if not any(isinstance(finder, _Aliases) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Aliases())
        sys.meta_path.append(_Missing())


def attribute(package: ModuleType, name: str) -> Any:
    """`deepspeed.NAME`, where `package` is `shardwise`."""
    if name in _SHIM_ONLY:
        return importlib.import_module(f"deepspeed.{name}")
    if name not in package.__all__:
        raise AttributeError(_explanation(name))
    value = getattr(package, name)
    if isinstance(value, ModuleType):
        _explain_missing_attributes(value)
    return value


@functools.cache
def _explain_missing_attributes(module: ModuleType) -> None:
    own = vars(module).get("__getattr__")

    def missing(name: str) -> Any:
        if name == "__path__":  # Only for a package does `from module import name` ask the finders, which explain.
            return []
        if own is not None:
            with contextlib.suppress(AttributeError):
                return own(name)
        raise AttributeError(_explanation(f"{module.__name__}.{name}"))

    vars(module)["__getattr__"] = missing
    for value in list(vars(module).values()):
        if isinstance(value, ModuleType) and value.__name__.startswith(f"{module.__name__}."):
            _explain_missing_attributes(value)


def _explanation(path: str) -> str:
    """`path` is what follows "deepspeed.", or the name of its counterpart here."""
    path = path.removeprefix("shardwise.").removeprefix("_deepspeed.shim.modules.")
    feature = next((_FEATURES[word] for word in path.split(".") if word in _FEATURES), None)
    what = f"deepspeed.{path} (DeepSpeed's {feature})" if feature else f"deepspeed.{path}"
    return (
        f"Shardwise is standing in for DeepSpeed, and does not provide {what}. "
        "Do without it, or start this job with DeepSpeed's own launcher."
    )


def _refuse(path: str) -> None:
    """Stop the import that the calling finder serves. A mere question, through importlib's `find_spec`, gets None."""
    frame: FrameType | None = sys._getframe(2)
    while frame is not None and frame.f_code.co_name in ("find_spec", "_find_spec"):  # Finders may wrap each other.
        if frame.f_code is importlib.util.find_spec.__code__:
            return
        frame = frame.f_back
    # Without a `name`, or `from package import x` would put a message of its own in place of this one.
    raise ModuleNotFoundError(_explanation(path))


class _Aliases(MetaPathFinder, Loader):
    def find_spec(self, fullname: str, path: Any = None, target: ModuleType | None = None) -> ModuleSpec | None:
        package, _, rest = fullname.partition(".")
        if package != "deepspeed" or not rest:
            return None
        root = "shardwise._deepspeed.shim.modules" if rest.partition(".")[0] in _SHIM_ONLY else "shardwise"
        if "._" in fullname or importlib.util.find_spec(f"{root}.{rest}") is None:
            _refuse(rest)
            return None
        ours = importlib.import_module(f"{root}.{rest}")
        _explain_missing_attributes(ours)
        return ModuleSpec(fullname, self, origin=ours.__file__, loader_state=ours)

    def get_code(self, fullname: str) -> CodeType | None:
        """For `python -m deepspeed.x`."""
        spec = self.find_spec(fullname)
        assert spec is not None
        code: CodeType | None = spec.loader_state.__loader__.get_code(spec.loader_state.__name__)
        return code

    def exec_module(self, module: ModuleType) -> None:
        # Python returns whatever is in sys.modules afterwards. Handing it ours earlier would overwrite its __spec__.
        assert module.__spec__ is not None
        sys.modules[module.__name__] = module.__spec__.loader_state


class _Missing(MetaPathFinder):
    """Asked last. `from deepspeed.utils import x` looks for `shardwise.utils.x`, so the error is raised for that."""

    def find_spec(self, fullname: str, path: Any = None, target: ModuleType | None = None) -> None:
        if fullname.startswith("shardwise."):
            _refuse(fullname)
