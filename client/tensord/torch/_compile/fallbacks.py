"""Log a warning when PyTorch falls back to the caller's machine for code that was meant to run on a service.

The backend is never called for such code, so this listens to PyTorch's process-wide hooks, and ignores what concerns
other backends. It logs, because a Python warning that a filter turns into an exception would corrupt Dynamo's state.
"""

import functools
import inspect
import logging
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

import torch
from torch._dynamo import eval_frame
from torch._dynamo.exc import Unsupported, UserError
from torch._dynamo.utils import counters

_log = logging.getLogger("tensord.torch")


def report_for(backend: Callable[..., Any]) -> None:
    """Install the hooks, for the functions and modules that are compiled with this backend."""
    reporter = _Reporter(backend)
    handler = torch._dynamo.callback_handler
    handler.start_callbacks = _Callbacks(handler.start_callbacks, reporter.on_compile_start)
    handler.end_callbacks = _Callbacks(handler.end_callbacks, reporter.on_compile_end)
    logging.getLogger("torch._dynamo.convert_frame").addFilter(reporter.on_log_record)
    torch.nn.modules.module.register_module_module_registration_hook(reporter.on_submodule)


class _Callbacks(list[Callable[..., None]]):
    """Dynamo's callbacks and one of ours, which stays when `torch.compiler.reset` clears the others."""

    def __init__(self, others: list[Callable[..., None]], permanent: Callable[..., None]) -> None:
        super().__init__([*others, permanent])
        self._permanent = permanent

    def clear(self) -> None:
        self[:] = [self._permanent]


class _Reporter:
    """The hooks that notice code which PyTorch leaves on the caller's machine."""

    def __init__(self, backend: Callable[..., Any]) -> None:
        self._backend = backend
        self._earlier_breaks: Counter[str] = Counter()

    def on_compile_start(self, arguments: object) -> None:
        self._earlier_breaks = counters["graph_break"].copy()

    def on_compile_end(self, arguments: object) -> None:
        """Report the graph breaks in the function that was just compiled, or the reason why Dynamo gave up on it."""
        reasons = list(counters["graph_break"] - self._earlier_breaks)
        if not reasons and isinstance(error := sys.exception(), Unsupported | UserError):
            reasons = [str(error)]
        if reasons and (function := self._function_falling_back()):
            summary = "; ".join(dict.fromkeys([reason.strip().partition("\n")[0] for reason in reasons]))
            _log.warning(
                "tensord: PyTorch could not capture all of %s, so that part runs on this machine: %s. "
                "Compile with fullgraph=True to make this an error, with the details.",
                function,
                summary,
            )

    def on_log_record(self, record: logging.LogRecord) -> bool:
        """Report the recompile limit. Dynamo runs no callback there, and its log does not say what follows."""
        if str(record.msg).startswith("torch._dynamo hit config.") and (function := self._function_falling_back()):
            _log.warning(
                "tensord: %s has reached PyTorch's recompile limit, so its further variants run on this machine. "
                "Raise torch._dynamo.config.recompile_limit, or compile with fullgraph=True to make this an error.",
                function,
            )
        return True

    def on_submodule(self, parent: torch.nn.Module, name: str, module: torch.nn.Module | None) -> None:
        """Intercept `generate`, which the wrapper from `torch.compile(model)` forwards to the uncompiled model."""
        if not isinstance(parent, eval_frame.OptimizedModule) or not hasattr(type(module), "generate"):
            return
        contexts = [frame.f_locals.get("dynamo_ctx") for frame in _frames_of(eval_frame.OptimizedModule.__init__)]
        if contexts and self._is_ours(getattr(contexts[0], "callback", None)):
            vars(parent)["generate"] = functools.partial(_generate, module)

    def _function_falling_back(self) -> str | None:
        """Describe the function that Dynamo is compiling, if it is for our backend and a failure would be silent."""
        for frame in _frames_of(torch._dynamo.convert_frame.ConvertFrame.__call__):
            if self._is_ours(frame.f_locals["self"]):
                return _describe(frame.f_locals["frame"])
        return None

    def _is_ours(self, callback: Any) -> bool:
        innermost = eval_frame.innermost_backend(callback)
        return getattr(innermost, "compiler_fn", innermost) is self._backend


def _describe(frame: Any) -> str:
    code: CodeType = frame.f_code
    if code.co_filename == torch._dynamo.external_utils.__file__ and "fn" in frame.f_locals:
        wrapped = frame.f_locals["fn"]  # Dynamo wraps PyTorch's own modules and functions in one of its own
        return getattr(wrapped, "__name__", type(wrapped).__name__)
    return f"{code.co_name} ({code.co_filename}:{code.co_firstlineno})"


def _frames_of(function: Callable[..., Any]) -> Iterator[FrameType]:
    """Yield the active calls of this function. PyTorch's hooks do not pass the backend, but these frames hold it."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code is function.__code__:
            yield frame
        frame = frame.f_back


def _generate(model: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    is_compiled = model._compiled_call_impl is not None or hasattr(model.forward, "_torchdynamo_orig_callable")
    if not is_compiled:
        _log.warning(
            "tensord: generate runs on this machine, because torch.compile(model) compiles only calls of the model "
            'itself. Use model.compile(backend="tensord"), and then model.generate.'
        )
    return model.generate(*args, **kwargs)
