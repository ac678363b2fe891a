"""Running a template within limits of time and size."""

from collections.abc import Iterable, Iterator, Mapping, Sized
from time import thread_time
from typing import Any, NoReturn

from jinja2 import Environment, Template, nodes, pass_context
from jinja2.exceptions import SecurityError, TemplateError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

MAX_SECONDS = 5  # of CPU time, for one prompt
MAX_CHARS = 1 << 25
_MAX_BITS = 1 << 16
_DEADLINE = "the deadline"  # a variable that no template can name


def sandbox() -> Environment:
    """transformers' environment for chat templates, so that its dialect carries over, with limits added."""
    from engine_kernels.private import try_private

    name, instead = "transformers' _compile_jinja_template", "decision templates run in Jinja's own sandbox"
    fault = try_private(name, _transformers_sandbox, instead=instead)
    own: Any = _jinja_sandbox() if fault else _transformers_sandbox()
    own.filters = own.filters | {"_checked": _checked, "_paced": _paced}
    own.intercepted_binops, own.concat = frozenset(["*", "**"]), _join
    own.binop_table = own.binop_table | {"*": _multiply, "**": _power}
    return own


def limited(environment: Environment, tree: nodes.Template) -> Template:
    """Compile a template with checks of time and size. Run it with `render`."""
    return environment.from_string(_Guard().visit(tree).set_environment(environment))


def render(template: Template, variables: Mapping[str, Any]) -> str:
    return template.render({**variables, _DEADLINE: thread_time() + MAX_SECONDS})


def _transformers_sandbox() -> ImmutableSandboxedEnvironment:
    from transformers.utils.chat_template_utils import _compile_jinja_template

    environment = _compile_jinja_template("").environment
    if not isinstance(environment, ImmutableSandboxedEnvironment):
        raise TypeError("its environment is not a sandbox")
    return environment.overlay()


def _jinja_sandbox() -> ImmutableSandboxedEnvironment:
    """transformers' dialect from public parts. The renderer adds `tojson` and the date."""

    def raise_exception(message: str) -> NoReturn:
        raise TemplateError(message)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols]
    )
    environment.globals["raise_exception"] = raise_exception
    return environment


class _Generation(Extension):
    """The tag that marks an assistant's text for training. It changes no output."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _Guard(NodeTransformer):
    """Inserts a check in each loop iteration, call and concatenation: what can repeat work or add size."""

    def visit_For(self, node: nodes.For) -> nodes.Node:
        node.iter = _through("_paced", node.iter)
        return self.generic_visit(node)

    def visit_CallBlock(self, node: nodes.CallBlock) -> nodes.Node:
        node.body = [self.visit(child) for child in node.body]  # its call must stay a bare call
        return node

    def visit_Call(self, node: nodes.Expr) -> nodes.Node:
        return _through("_checked", self.generic_visit(node))

    visit_Add = visit_Concat = visit_Call


def _through(name: str, node: nodes.Node) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


@pass_context
def _checked(context: Context, value: Any) -> Any:
    if thread_time() > context[_DEADLINE]:
        raise SecurityError(f"it runs for more than {MAX_SECONDS} seconds")
    _require_small(len(value) if isinstance(value, str | list | tuple) else 0)
    return value


@pass_context
def _paced(context: Context, items: Iterable[Any]) -> Iterator[Any]:
    return (_checked(context, item) for item in items)


def _join(pieces: Iterable[str]) -> str:
    kept, size = [], 0
    for piece in pieces:
        _require_small(size := size + len(piece))
        kept.append(piece)
    return "".join(kept)


def _multiply(a: Any, b: Any) -> Any:
    _require_small(_bits(a) + _bits(b), _MAX_BITS)
    for repeated, times in (a, b), (b, a):
        if isinstance(repeated, Sized) and isinstance(times, int):
            _require_small(len(repeated) * times)
    return a * b


def _power(base: Any, exponent: Any) -> Any:
    _require_small(_bits(base) * exponent, _MAX_BITS)
    return base**exponent


def _bits(value: Any) -> int:
    return value.bit_length() if isinstance(value, int) else 0


def _require_small(size: int, limit: int = MAX_CHARS) -> None:
    if size > limit:
        raise SecurityError("it builds a value too large for any prompt")
