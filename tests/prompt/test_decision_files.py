"""Tuned checkpoints: finding their files, refusing those that would be misread, and their answers."""

# ruff: noqa: F811
import json
import shutil

import pytest
import torch

from engine import Engine
from engine.checkpoint import hub
from engine.checkpoint import memory as fit
from engine.checkpoint.quantized import bitsandbytes
from engine.errors import ModelError, SettingError
from engine.files import ModelFiles, load_prompter
from engine.prompt import Prompter
from engine.schema import probabilities_of
from tests.conftest import SMOL
from tests.support.mock_hub import fake_hub  # noqa: F401
from tests.support.tuned import (  # noqa: F401
    LORA,
    QUESTIONS,
    SETTINGS,
    TEMPLATE,
    TUNED,
    base,
    checkpoints,
    put,
    text_of,
    under,
    weights_among,
)
from tests.support.vocabularies import INST


def save_lora(base, folder):
    bitsandbytes()  # before PEFT imports it
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    config = LoraConfig(r=2, target_modules=["v_proj", "down_proj"], init_lora_weights=False)
    get_peft_model(AutoModelForCausalLM.from_pretrained(base), config).save_pretrained(folder)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["template", "no template", "hybrid", "subfolder", "adapter"])
def test_answers_equal_those_of_the_pipeline(checkpoints, base, tmp_path, layout):
    pytest.importorskip("transformers.decision")
    from transformers import AutoModelForCausalLM, pipeline

    model = base
    if layout == "hybrid":
        model = shutil.copytree(checkpoints["hybrid"], tmp_path / "hybrid")
    if layout == "adapter":
        model = save_lora(base, tmp_path / "lora")
    put(model, {"decision.json": SETTINGS} if layout == "no template" else TUNED)
    if layout == "subfolder":
        save_lora(base, base / "tuned")
        put(base, {"decision.json": SETTINGS | {"adapter": "tuned"}})
    request = {"state": {"note": "The tap <s>drips<|mark|>", "n": 2}, "questions": QUESTIONS}
    # Given the hybrid's folder, the pipeline looks for a class itself, and on the way takes over 20 GB.
    reference = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    decide = pipeline("decision", reference, tokenizer=str(base), decision_config=str(model), device="cpu")
    theirs = decide(request)
    with Engine.load(model, dtype="float32", device="cpu", tune=False) as engine:
        answers = engine.answer(request).answers
    assert answers["wet"].noul == pytest.approx(theirs["wet"]["noul"], abs=1e-4)
    for name in ("who", "how"):
        assert probabilities_of(answers[name]) == pytest.approx(theirs[name]["probabilities"], abs=1e-4)


def test_a_growing_conversation_hits_a_hybrid_cache(checkpoints, tmp_path):
    turns = [{"role": "user", "content": f"Turn {at} says that the tap drips."} for at in range(6)]
    options = {"dtype": "float32", "device": "cpu", "tune": False, "template": put(tmp_path, TUNED)}
    with Engine.load(checkpoints["hybrid"], **options) as engine:
        engine.system_one(turns[:-1], QUESTIONS)
        grown = engine.system_one(turns, QUESTIONS)
        fresh = engine.answer({"state": turns, "questions": QUESTIONS}, scope="other")
    assert grown.usage.x_cached_tokens > len(json.dumps(turns[:-1])) - 10
    assert grown.answers["wet"].noul == pytest.approx(fresh.answers["wet"].noul, abs=1e-4)


def config(**changes):
    return {"config.json": {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"]} | changes}


@pytest.mark.parametrize(
    ("files", "reason"),
    [
        (config(model_type="jev"), "own head"),
        (config(architectures=["NemotronForDecision"]), "own head.*NemotronForDecision"),
        (config(architectures=["Qwen3ForSequenceClassification"]) | TUNED, "own head"),
        (config(architectures=["Qwen3_5TextModel"]), "own head"),
        (config(custom_pipelines={"decision": {}}), "own head"),
        ({"readout.safetensors": ""}, "own head.*readout"),
        ({"judge_config.json": {}}, "own head"),
        ({"head.pt": ""} | LORA, "own head.*head.pt"),
        (LORA | {"adapter_config.json": {"task_type": "SEQ_CLS"}}, "own head.*SEQ_CLS"),
        (
            {"decision_config.json": {"codes": ["A"], "attention_mode": "noncausal_full_attention"}} | TUNED,
            "own head.*and needs bidirectional attention",
        ),
        (config(text_config={"is_causal": False}), "bidirectional"),
        (config(use_bidirectional_attention="all"), "bidirectional"),
        ({"joint_config.json": {}}, "all questions in one prompt"),
        ({"decision_template.jinja": "{{ state }}{{ questions }}"}, "all questions in one prompt"),
        ({"decision_template.jinja": TEMPLATE.replace("{% endfor", "<|mark|>{% endfor")}, "own head"),
        ({"decision.json": {"sanitize_control_tokens": False}}, "turns off control-token escaping"),
        ({"decision.json": {"pooling": "last"}}, "none of transformers' settings"),
        ({"decision.json": {"temperature": 1.3}}, "temperature"),
        ({"decision.json": {"temperature": {"noul": 0}}}, "temperature.noul"),
        ({"decision.json": {"temperature": {"Noul": 2}}}, "temperature.Noul"),
        ({"decision.json": {"noul_options": ["no", "yes"]}}, "noul_options"),
        ({"decision.json": "{"}, "decision.json.*JSON"),
        ({"decision.json": {"adapter": "../base"}}, "outside the checkpoint"),
        ({"decision.json": {"adapter": "/tuned"}}, "outside the checkpoint"),
        ({"decision.json": {"adapter": "tuned"}}, "has no tuned/adapter_config.json"),
        ({"chat_template.jinja": INST + "<think>"}, "<think> open"),
        ({"config.json": "[]"}, "not a JSON object"),
    ],
)
def test_refusals_come_before_any_weights(fake_hub, base, files, reason):
    with pytest.raises(ModelError, match=reason):
        ModelFiles.find(fake_hub.publish("org/odd", files, like=base))
    assert not weights_among(fake_hub.fetched)
    with pytest.raises(ModelError, match=reason):
        ModelFiles.find(put(base, files) if "../" not in str(files) else put(base / "inner", files))


@pytest.mark.parametrize("generic", [False, True])
@pytest.mark.slow
def test_a_model_that_cannot_fit_is_not_downloaded(fake_hub, base, monkeypatch, generic):
    size = (base / "model.safetensors").stat().st_size
    monkeypatch.setattr(fit, "free_bytes", lambda *_, **__: 0.8 * size)
    options = {"device": "cpu", "tune": False, "generic": generic}
    with pytest.raises(ModelError, match=r"org/base needs.*would fit: --dtype bfloat16 \("):
        Engine.load("org/base", dtype="float32", **options)
    assert not weights_among(fake_hub.fetched)
    Engine.load("org/base", dtype="bfloat16", **options).close()


@pytest.mark.parametrize("generic", [False, True])
def test_with_no_headers_on_the_hub_the_refusal_follows_the_download(fake_hub, monkeypatch, generic):
    monkeypatch.setattr(fit, "free_bytes", lambda *_, **__: 1000)
    fake_hub.ranges = False
    with pytest.raises(ModelError, match="What would fit"):
        Engine.load("org/base", generic=generic)
    assert weights_among(fake_hub.fetched)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"model_type": "qwen4_exp"}, "qwen4_exp"),
        ({"model_type": "own", "auto_map": {"a": "b"}}, "remote-code"),
    ],
)
def test_a_model_that_no_path_can_run_is_not_downloaded(fake_hub, base, changes, reason):
    with pytest.raises(ModelError, match=reason):
        Engine.load(fake_hub.publish("org/odd", config(**changes), like=base))
    assert not weights_among(fake_hub.fetched)


def test_files_that_only_look_like_a_head_are_let_through(base):
    stored = json.loads((base / "config.json").read_text()) | {"use_bidirectional_attention": "vision"}
    put(base, {"config.json": stored, "calibration.json": {}, "lm_head.safetensors": ""})
    assert isinstance(ModelFiles.find(base).prompter(500), Prompter)


def test_an_adapter_linked_out_of_its_checkpoint_is_refused(base, tmp_path):
    (base / "tuned").symlink_to(put(tmp_path / "elsewhere", LORA))
    with pytest.raises(ModelError, match="outside the checkpoint"):
        ModelFiles.find(put(base, {"decision.json": {"adapter": "tuned"}}))


@pytest.mark.parametrize("subfolder", ["", "runs/[1]/"])
@pytest.mark.parametrize("as_model", [False, True])
def test_an_adapter_brings_its_prompt_and_can_name_its_base(fake_hub, subfolder, as_model):
    files = TUNED | {subfolder + name: content for name, content in LORA.items()} | under("other", LORA)
    files["decision.json"] = SETTINGS | {"adapter": subfolder}
    name = fake_hub.publish("org/lora", files)
    model, adapter = (name, None) if as_model else ("org/base", name)
    assert text_of(load_prompter(model, adapter=adapter)).startswith('<s>Decide.\n"Rain"')
    assert not weights_among(fake_hub.fetched)
    source = ModelFiles.find(model, adapter).source
    assert source.name == model
    assert (source.folder / "model.safetensors").exists()
    assert {path.name for path in source.adapter.iterdir()} >= set(LORA)
    expected = {"org/base/model.safetensors", f"org/lora/{subfolder}adapter_model.safetensors"}
    assert weights_among(fake_hub.fetched) == expected


def test_the_users_prompt_comes_before_the_adapters_and_that_before_the_models(base, tmp_path):
    def worded(word):
        return TUNED | {"decision_template.jinja": word + TEMPLATE}

    lora = put(tmp_path / "lora", LORA)
    put(base, worded("Model"))
    assert text_of(load_prompter(base, adapter=lora)).startswith("Model")
    assert text_of(load_prompter(base, adapter=put(lora, worded("Adapter")))).startswith("Adapter")
    own = put(tmp_path / "own", worded("Own") | {"bare.jinja": "Bare" + TEMPLATE})
    for template in (own, own / "decision.json", own / "decision_template.jinja"):
        prompter = load_prompter(base, adapter=lora, template=template)
        assert text_of(prompter).startswith("Own")
        assert prompter.temperatures == SETTINGS["temperature"]
    bare = load_prompter(base, template=own / "bare.jinja")
    assert text_of(bare).startswith("Bare")
    assert not bare.temperatures


def test_files_saved_on_windows_give_the_same_prompt(base, tmp_path):
    clean = load_prompter(base, template=put(tmp_path, TUNED))
    for name in TUNED:
        (tmp_path / name).write_text((tmp_path / name).read_text(), encoding="utf-8-sig", newline="\r\n")
    assert load_prompter(base, template=tmp_path).version == clean.version
    (tmp_path / "decision.json").write_text("{}", encoding="utf-16")
    with pytest.raises(SettingError, match="UTF-8"):
        load_prompter(base, template=tmp_path)


def test_settings_that_cannot_be_met_are_named(base, tmp_path):
    with pytest.raises(SettingError, match="no template at"):
        ModelFiles.find(base, template=tmp_path / "missing.jinja")
    with pytest.raises(SettingError, match="neither"):
        ModelFiles.find(base, template=tmp_path)
    with pytest.raises(SettingError, match="--adapter"):
        ModelFiles.find(base, template=put(tmp_path / "own", {"decision.json": {"adapter": "tuned"}}))
    with pytest.raises(ModelError, match=r"has no adapter_config\.json.*--adapter"):
        ModelFiles.find(base, tmp_path)
    with pytest.raises(ModelError, match="names no base"):
        ModelFiles.find(put(tmp_path / "orphan", LORA | {"adapter_config.json": {}}))
    put(base, under("tuned", LORA) | {"decision.json": {"adapter": "tuned"}})
    with pytest.raises(SettingError, match="only one can be merged"):
        ModelFiles.find(base, put(tmp_path / "second", LORA))


@pytest.mark.parametrize("trusted", [False, True])
def test_only_what_is_needed_is_fetched(fake_hub, base, trusted):
    index = {"model.safetensors.index.json": {"weight_map": {"a": "layers-0.safetensors"}}}
    extras = dict.fromkeys(["layers-0.safetensors", "consolidated.safetensors", "code.py", "onnx/x.json"], "")
    ModelFiles.find(fake_hub.publish("org/sharded", index | extras, like=base), trust_remote_code=trusted)
    expected = {"org/sharded/layers-0.safetensors", *["org/sharded/code.py"] * trusted}
    assert weights_among(fake_hub.fetched) == expected
    assert "org/sharded/onnx/x.json" not in fake_hub.fetched
    with pytest.raises(ModelError, match=r"cannot get the adapter org/none.*--adapter"):
        ModelFiles.find("org/base", "org/none")


@pytest.mark.hub
def test_a_cached_model_is_found_in_silence(capfd):
    hub.Repo.open(SMOL).fetch(["model.safetensors"])
    capfd.readouterr()
    assert (ModelFiles.find(SMOL).source.folder / "model.safetensors").exists()
    assert "Fetching" not in capfd.readouterr().err
