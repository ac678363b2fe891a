"""When a library's private function is gone or has changed, the engine warns once and takes a public one."""

import pytest
import torch
from jinja2 import TemplateError
from jinja2.exceptions import SecurityError
from tokenizers import models
from transformers.utils import chat_template_utils

from engine import Engine
from engine.prompt.decision import sandbox
from engine.prompt.tokenizing import tokenizer
from engine_kernels import cpu, private
from engine_kernels.quant.row import with_w8a8
from engine_kernels.select import select_kernels
from tests.support.serving import REQUEST, tiny_folder
from tests.support.vocabularies import INST, save, sentencepiece, unigram

OPERATORS = [
    ("mkldnn", "_reorder_linear_weight", None),
    ("mkldnn", "_linear_pointwise", None),
    ("onednn", "qlinear_prepack", "int8"),
    ("onednn", "qlinear_pointwise", "int8"),
]


@pytest.fixture(autouse=True)
def warnings(caplog):
    private._warn_once.cache_clear()
    return lambda: [record.getMessage() for record in caplog.records if "has changed" in record.getMessage()]


class Without:
    """A namespace of torch.ops that lacks one operator. Deleting it would not do: torch looks it up again."""

    def __init__(self, namespace, name):
        self.namespace, self.name = namespace, name

    def __getattr__(self, name):
        if name == self.name:
            raise AttributeError(name)
        return getattr(self.namespace, name)


def spoil(monkeypatch, space, name, how):
    namespace = getattr(torch.ops, space)
    real = getattr(namespace, name)
    if how == "gone":
        monkeypatch.setattr(torch.ops, space, Without(namespace, name))
    else:
        monkeypatch.setattr(namespace, name, lambda *given: real(*given, "one more", "and another"))


def ask(**options):
    with Engine.load(tiny_folder(), device="cpu", dtype="float32", **options) as engine:
        reply = engine.system_one(REQUEST["state"], REQUEST["questions"])
        return reply.answers["leak"].noul, engine.info.fallback


@pytest.mark.slow
@pytest.mark.parametrize("how", ["gone", "another signature"])
@pytest.mark.parametrize(("space", "name", "quantize"), OPERATORS)
def test_the_engine_answers_without_an_operator(monkeypatch, warnings, space, name, quantize, how):
    with monkeypatch.context() as patch:  # the reference, since int8 weights are rounded to suit the CPU
        patch.setattr("engine_kernels.cpu.int8.with_onednn_int8", with_w8a8)
        expected, fallback = ask(quantize=quantize)
    assert (fallback, warnings()) == (None, [])
    spoil(monkeypatch, space, name, how)
    for _ in range(2):
        answer, fallback = ask(quantize=quantize)
        assert answer == pytest.approx(expected, abs=1e-5)
    (warning,) = warnings()
    assert f"torch.ops.{space} is missing" in warning
    assert fallback and fallback in warning


def test_bf16_runs_without_the_test_for_its_support(monkeypatch, warnings):
    monkeypatch.setattr(cpu, "has_native_bf16", lambda: True)
    spoil(monkeypatch, "mkldnn", "_is_mkldnn_bf16_supported", "gone")
    (kernels, fallback), x = select_kernels("cpu", torch.bfloat16), torch.eye(8, dtype=torch.bfloat16)
    assert kernels.linear(x, kernels.pack(x, torch.bfloat16)).equal(x)
    assert "_is_mkldnn_bf16_supported" in fallback
    assert len(warnings()) == 1


@pytest.mark.parametrize(("space", "name", "quantize"), OPERATORS[1::2])
def test_an_operator_that_gives_another_result_is_not_used(monkeypatch, space, name, quantize):
    real = getattr(getattr(torch.ops, space), name)
    monkeypatch.setattr(getattr(torch.ops, space), name, lambda *given: real(*given) * 2)
    assert "a wrong product" in select_kernels("cpu", torch.float32, quantize)[1]


@pytest.mark.parametrize(("backend", "kind"), [(sentencepiece, models.BPE), (unigram, models.Unigram)])
def test_text_is_split_alike_without_resize_cache(tmp_path, monkeypatch, warnings, backend, kind):
    folder, text, rebuilt = save(tmp_path, backend(), INST), "AZ  BY is wet</s>", []
    expected = tokenizer.load_tokenizer(folder).backend_tokenizer

    class Recorded(type):
        def __instancecheck__(cls, model):
            return isinstance(model, models.BPE)

        def __call__(cls, **options):
            rebuilt.append(options["cache_capacity"])
            return models.BPE(**options)

    monkeypatch.setattr(tokenizer, "BPE", Recorded("BPE", (), {}))
    monkeypatch.delattr(kind, "_resize_cache")
    found = tokenizer.load_tokenizer(folder).backend_tokenizer
    assert (found.to_str(), found.encode(text).ids) == (expected.to_str(), expected.encode(text).ids)
    assert rebuilt == ([0] if kind is models.BPE else [])
    assert len(warnings()) == 1


def rendered(source):
    environment = sandbox.sandbox()
    return sandbox.render(sandbox.limited(environment, environment.parse(source)), {"items": [1, 2, 3]})


@pytest.mark.parametrize("changed", [None, lambda template, dialect: None], ids=["gone", "another signature"])
def test_templates_run_alike_without_transformers_compiler(monkeypatch, warnings, changed):
    source = (
        "  {% for item in items %}\n{% if item == 3 %}{% break %}{% endif %}"
        "{% generation %}<{{ item * 2 }}>{% endgeneration %}\n  {% endfor %}\nend"
    )
    expected = rendered(source)
    if changed:
        monkeypatch.setattr(chat_template_utils, "_compile_jinja_template", changed)
    else:
        monkeypatch.delattr(chat_template_utils, "_compile_jinja_template")
    assert rendered(source) == expected == "<2><4>end"
    with pytest.raises(TemplateError, match="No"):
        rendered("{{ raise_exception('No') }}")
    for unsafe in ("{{ ''.__class__.__mro__ }}", "{{ items.append(4) }}", "{{ 'x' * 100000000 }}"):
        with pytest.raises(SecurityError):
            rendered(unsafe)
    assert len(warnings()) == 1
