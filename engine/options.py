"""The options of `Engine.load`, and the limits that the library and the commands share.

The hook imports this module before every tool call, so it does without torch, pydantic and dataclasses.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple, TypedDict, TypeVar, cast

from engine.errors import ModelError

if TYPE_CHECKING:
    from torch import Tensor

DEFAULT_MODEL = "Qwen/Qwen3.5-4B"
MAX_DEPTH = 64
MAX_QUESTIONS = 1024
MAX_QUEUE = 1024
MAX_REQUEST_TOKENS = 262_144

_Function = TypeVar("_Function", bound=Callable[..., Any])
_DTYPES = ("auto", "float32", "bfloat16", "float16")
_QUANTIZATIONS = ("nf4", "int8", "fp8")


class About(NamedTuple):
    """What a load option means, and what it changes.

    changes: "speed" if only where and how fast the model runs; "prompt" if the prompt's tokens, which need
        only a model's small files; "answers" if the replies in any other way.
    least: for an integer, its smallest value.
    """

    help: str
    changes: Literal["speed", "prompt", "answers"]
    default: Any = None
    least: int | None = None


class LoadOptions(TypedDict, total=False):
    """The keywords of `Engine.load`. Its help, its checks and the command line's flags all come from here."""

    revision: Annotated[str | None, About("The model's commit, tag or branch on the hub.", "prompt")]
    device: Annotated[str, About("auto, cpu, cuda, cuda:N or mps.", "speed", "auto")]
    dtype: Annotated[str, About("auto, float32, bfloat16 or float16.", "answers", "auto")]
    quantize: Annotated[str | None, About("nf4 to save memory; int8 or fp8 for speed.", "answers")]
    adapter: Annotated[str | Path | None, About("A PEFT LoRA to merge: hub id or folder.", "answers")]
    calibration: Annotated[str | Path | None, About("A file that calibrate wrote.", "answers")]
    orders: Annotated[
        int | None, About("Option orders to average. Default: by question type.", "prompt", least=1)
    ]
    template: Annotated[
        str | Path | None, About("A decision template, or a folder with decision.json.", "prompt")
    ]
    generic: Annotated[bool, About("Run transformers' own model, which is slower.", "answers", False)]
    device_map: Annotated[
        str | Mapping[str, int | str] | None,
        About("Spread the model over devices, e.g. auto. Implies --generic.", "answers"),
    ]
    trust_remote_code: Annotated[
        bool, About("Run the Python code that comes with the model.", "prompt", False)
    ]
    tune: Annotated[
        bool, About("Build the fast path first: slower to start, quicker to answer.", "speed", True)
    ]
    graphs: Annotated[
        bool, About("Capture CUDA graphs in the fast path. They pay only over many requests.", "speed", True)
    ]
    token_budget: Annotated[
        int | None, About("Most tokens in one pass; lower it to save memory.", "speed", least=1)
    ]
    cache_bytes: Annotated[
        int | None, About("Device memory for the prefix cache; 0 turns it off.", "speed", least=0)
    ]
    max_queue: Annotated[
        int, About("Most short requests in hand at once; more raise BusyError.", "speed", MAX_QUEUE, least=1)
    ]
    max_request_tokens: Annotated[
        int, About("Most distinct tokens in one request.", "answers", MAX_REQUEST_TOKENS, least=1)
    ]
    weights: Annotated[
        Mapping[str, "Tensor"] | None, About("A state dict in place of the model's safetensors.", "answers")
    ]


ABOUT: dict[str, About] = {name: hint.__metadata__[0] for name, hint in LoadOptions.__annotations__.items()}
DEFAULTS = {name: about.default for name, about in ABOUT.items()}
TUNING = frozenset(name for name, about in ABOUT.items() if about.changes == "speed")
PROMPTING = frozenset(name for name, about in ABOUT.items() if about.changes == "prompt")


def checked_options(given: Mapping[str, Any]) -> LoadOptions:
    """Every load option, with the defaults filled in. Raises for an unknown name or an invalid value."""
    if unknown := [name for name in given if name not in ABOUT]:
        raise TypeError(f"Engine.load() got an unexpected keyword argument {unknown[0]!r}")
    options = {**DEFAULTS, **given}
    if options["dtype"] not in _DTYPES:
        raise ModelError(f"dtype must be {', '.join(_DTYPES)}; got {options['dtype']!r}")
    if options["quantize"] not in (None, *_QUANTIZATIONS):
        raise ModelError(f"quantize must be one of {', '.join(_QUANTIZATIONS)}; got {options['quantize']!r}")
    for name, value in options.items():
        least, is_unset = ABOUT[name].least, value is None and DEFAULTS[name] is None
        if least is not None and not is_unset and (type(value) is not int or value < least):
            raise ModelError(f"{name} must be an integer of at least {least}; got {value!r}")
    return cast(LoadOptions, options)


def lists_load_options(function: _Function) -> _Function:
    """Add each load option, with its default and meaning, to the function's docstring."""
    lines = (f"        {name}={about.default!r}: {about.help}" for name, about in ABOUT.items())
    function.__doc__ = "\n".join([f"{function.__doc__}\n", *lines])
    return function
