"""The generic path against transformers on whole prompts."""

import gc
import json
import random
import tempfile
from functools import cache

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, BitsAndBytesConfig

from bench.harness.shapes import random_model
from engine import Choice, Engine, Noul
from engine.checkpoint.quantized import bitsandbytes
from engine.checkpoint.source import ModelSource
from engine.errors import ModelError, NumericalError, OutOfMemoryError
from engine.generic import scheduler as generic_scheduler
from engine.generic.config import load_config, steady_length
from engine.generic.model import GenericModel, Past
from engine.loading import generic as generic_check
from engine.loading.settings import Settings
from engine.loading.startup import start
from engine.model.config import context
from tests.support.models import (
    HYBRID,
    TINY,
    TOKEN_IDS,
    VOCAB,
    forked_prompts,
    job_of,
    tangled_prompts,
    tiny,
    unforked,
)

SMALL = TINY | {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
WINDOWS = SMALL | {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
EYE = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
CONFIGS = {
    "gemma2": WINDOWS | {"attn_logit_softcapping": 0.2, "final_logit_softcapping": 2.0},
    "gemma3_text": WINDOWS,
    "gemma3": {"text_config": WINDOWS, "vision_config": EYE | {"image_size": 28, "patch_size": 14}},
    "gpt2": {
        "n_layer": 2,
        "n_embd": 32,
        "n_head": 2,
        "vocab_size": VOCAB,
        "bos_token_id": 1,
        "eos_token_id": 2,
    },
    "granite": SMALL | {"logits_scaling": 0.25},
    "phi": SMALL,  # its head has a bias
    "phi3": SMALL | {"head_dim": 8, "original_max_position_embeddings": 48, "rope_parameters": LONGROPE},
    "mixtral": SMALL | {"num_local_experts": 4},
    "lfm2": SMALL | {"layer_types": ["conv", "full_attention"]},
    "mamba": {"num_hidden_layers": 2, "hidden_size": 32, "state_size": 4, "vocab_size": VOCAB},
    "llama": SMALL | {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4},
}
PROMPTS = forked_prompts(40, [1, 2, 5, 5, 12, 37])


@cache
def model_of(family):
    if family not in CONFIGS:
        return tiny(family)
    model = random_model(AutoConfig.for_model(family, **CONFIGS[family]), "cpu", torch.float32)
    model.set_attn_implementation("eager")
    return model


def saved(folder, family, **changes):
    model_of(family).save_pretrained(folder)
    edit_config(folder, **changes)
    return folder


def edit_config(folder, name="config.json", **changes):
    (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | changes))


def edit_tensors(path, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    change(tensors)
    save_file(tensors, path, {"format": "pt"})


def backend_for(folder, dtype="float32", adapter=None, token_budget=32, **options):
    settings = Settings.resolve("cpu", dtype, generic=True, token_budget=token_budget, **options)
    return start(ModelSource("tiny", folder, adapter), settings)


def run(backend, prompts):
    backend.admit(job := job_of(prompts))
    while backend.jobs:
        backend.step()
    return job.future.result()


def error(backend, model, prompts=PROMPTS):
    return np.abs(run(backend, prompts) - unforked(model, prompts)).max()


def watch(backend, act):
    """Call `act` with the tokens [rows, width] of each pass."""

    def hook(_, inputs):
        act(inputs[0])

    backend.model.model.get_input_embeddings().register_forward_pre_hook(hook)


@pytest.mark.parametrize("family", [*sorted(CONFIGS.keys() - {"phi3", "mamba", "llama"}), "qwen3", "hybrid"])
def test_a_family_shares_its_state_and_matches_transformers(family, tmp_path):
    backend = backend_for(saved(tmp_path, family))
    assert error(backend, model_of(family)) < 1e-3
    assert backend.totals.computed_tokens == job_of(PROMPTS).tokens


def test_a_state_space_model_matches_whether_or_not_its_cache_forks(tmp_path):
    assert error(backend_for(saved(tmp_path, "mamba")), model_of("mamba")) < 1e-3


@pytest.mark.parametrize("seed", range(3))
def test_any_tree_of_prompts_matches_at_any_budget(seed, tmp_path):
    backend = backend_for(saved(tmp_path, "gemma2"), token_budget=[7, 64, 1024][seed])
    state = random.Random(seed).choices(TOKEN_IDS, k=9 * seed)
    assert error(backend, model_of("gemma2"), [state + p for p in tangled_prompts(seed, count=6)]) < 1e-3


def test_a_model_that_changes_with_length_is_not_forked_past_the_change(tmp_path):
    backend = backend_for(saved(tmp_path, "phi3"))
    assert error(backend, model_of("phi3"), PROMPTS[:3]) < 1e-3
    assert backend.totals.computed_tokens == job_of(PROMPTS[:3]).tokens
    assert error(backend, model_of("phi3")) < 1e-3
    backend.forks_up_to = 1024
    assert error(backend, model_of("phi3")) > 1e-2
    assert steady_length(AutoConfig.for_model("deepseek_v32", index_topk=24)) == 24


@pytest.mark.parametrize(
    ("dtype", "fault"), [("float32", "lost"), ("bfloat16", "lost"), ("float32", "raises")]
)
def test_a_cache_that_forks_wrongly_is_noticed_at_load(dtype, fault, tmp_path, monkeypatch, caplog):
    fork = Past.fork

    def faulty(past, rows):
        if fault == "raises":
            raise NotImplementedError
        copy = fork(past, rows)
        copy.cache.layers[0].conv_states[0].zero_()
        return copy

    assert backend_for(saved(tmp_path, "hybrid"), dtype).forks_up_to
    monkeypatch.setattr(Past, "fork", faulty)
    backend = backend_for(tmp_path, dtype)
    assert {"lost": "logits are off by", "raises": "cannot be forked"}[fault] in caplog.text
    assert not backend.forks_up_to
    if dtype == "float32":
        assert error(backend, model_of("hybrid"), PROMPTS[:2]) < 1e-3


def test_a_state_that_is_ignored_is_noticed_even_when_rounding_would_hide_it(tmp_path, monkeypatch, caplog):
    forward = GenericModel.forward

    @torch.inference_mode()
    def forgetful(model, rows, token_ids, past=None, **options):
        if past:
            past.cache.layers[0].conv_states[0].zero_()
        return forward(model, rows, token_ids, past, **options)

    def faint(tensors):
        tensors["model.layers.0.conv.out_proj.weight"] *= 0.01

    edit_tensors(saved(tmp_path, "lfm2") / "model.safetensors", faint)
    assert backend_for(tmp_path, "bfloat16").forks_up_to
    monkeypatch.setattr(GenericModel, "forward", forgetful)
    assert not backend_for(tmp_path, "bfloat16").forks_up_to
    assert "does not resume" in caplog.text
    monkeypatch.setattr(generic_check, "_reads_its_cache", lambda *_: True)
    assert backend_for(tmp_path, "bfloat16").forks_up_to


def test_a_wrapper_with_no_text_only_class_runs(tmp_path):
    config = AutoConfig.for_model(
        "llava", text_config=SMALL | {"model_type": "llama"}, vision_config=EYE | {"patch_size": 112}
    )
    model = AutoModelForImageTextToText.from_config(config).eval()
    model.save_pretrained(tmp_path)
    assert error(backend_for(tmp_path), model) < 1e-5


@pytest.mark.hub
def test_the_engine_gives_the_same_answers_on_either_path(smol, caplog):
    questions = {"leak": Noul(instructions="A leak?"), "who": Choice(criteria={"pipes": None, "roof": None})}
    with Engine.load(smol.name, dtype="float32", generic=True) as engine:
        ours, theirs = (e.system_one("Water is pooling", questions) for e in (engine, smol))
        assert (engine.kernels, engine.context, engine.vocab) == ("generic", smol.context, smol.vocab)
        assert engine.info.weight_bytes == pytest.approx(135e6 * 4, rel=0.01)
    assert "slower" in caplog.text
    assert ours.usage.input_tokens == theirs.usage.input_tokens
    assert ours.nouls["leak"].noul == pytest.approx(theirs.nouls["leak"].noul, abs=1e-4)
    assert ours.choices["who"].probabilities == pytest.approx(theirs.choices["who"].probabilities, abs=1e-4)


def test_a_state_dict_stands_in_for_the_files(tmp_path):
    model = model_of("granite")
    model.config.save_pretrained(tmp_path)
    with Engine.load(tmp_path, dtype="float32", device="cpu", weights=model.state_dict()) as engine:
        assert (
            np.abs(engine.next_token_logits(PROMPTS, TOKEN_IDS).numpy() - unforked(model, PROMPTS)).max()
            < 1e-3
        )


def test_half_precision_logits_do_not_tie(tmp_path):
    logits = run(backend_for(saved(tmp_path, "gemma2"), "bfloat16"), forked_prompts(10, [3] * 40))
    assert len(set(logits[:, 5])) == 40
    assert (torch.tensor(logits).bfloat16().float().numpy() != logits).mean() > 0.9


@pytest.mark.slow
def test_passes_and_copies_of_the_state_stay_bounded(tmp_path, monkeypatch):
    backend, shapes, heads = backend_for(saved(tmp_path, "granite"), token_budget=256), [], []
    watch(backend, lambda tokens: shapes.append(tuple(tokens.shape)))
    backend.model.head.register_forward_hook(lambda _, inputs, logits: heads.append(logits.shape[1]))
    state = forked_prompts(600, [1])[0]
    prompts = [[*state, *divmod(i, VOCAB)] for i in range(1000)] + [state + [96] * 300]
    state_bytes = len(state) * 2 * 2 * 2 * 16 * 4  # layers, keys and values, heads, head size, fp32
    monkeypatch.setattr(generic_scheduler, "COPY_BYTES_PER_TOKEN", int(25.5 * state_bytes / 256))
    logits = run(backend, prompts)
    assert (
        np.abs(logits[[0, 517, -1]] - unforked(model_of("granite"), prompts[::517] + prompts[-1:])).max()
        < 1e-3
    )
    assert max(rows * width for rows, width in shapes) <= 256
    assert max(rows for rows, _ in shapes) == 25
    assert set(heads) == {1}


def test_a_short_job_cuts_in_but_cannot_starve_a_long_one(tmp_path):
    backend = backend_for(saved(tmp_path, "gpt2"))
    backend.admit(long := job_of(PROMPTS))
    backend.step()
    backend.admit(short := job_of([[3, 4]]))
    backend.step()
    assert short.future.done()
    assert not long.future.done()
    for _ in range(24):
        backend.admit(job_of([[3]]))
        backend.step()
    assert np.abs(long.future.result(0) - unforked(model_of("gpt2"), PROMPTS)).max() < 1e-3


def test_a_cancelled_job_stops_within_its_pass(tmp_path):
    backend, job = backend_for(saved(tmp_path, "gpt2")), job_of(PROMPTS)
    watch(backend, lambda _: job.future.cancel())
    backend.admit(job)
    backend.step()
    assert (backend.jobs, backend.totals.passes) == ([], 0)
    assert error(backend, model_of("gpt2")) < 1e-3


def test_a_pass_that_runs_out_of_memory_is_tried_smaller_and_then_fails_only_its_job(tmp_path):
    backend, room = backend_for(saved(tmp_path, "hybrid"), token_budget=256), [50]

    def allocate(_, inputs):  # midway, when the first layers have already changed the cache
        if inputs[0].shape[:2].numel() > room[0]:
            raise torch.OutOfMemoryError("CUDA out of memory")

    backend.model.model.model.layers[2].mlp.register_forward_pre_hook(allocate)
    assert error(backend, model_of("hybrid")) < 1e-3
    room[0] = 10
    with pytest.raises(OutOfMemoryError, match="does not fit"):
        run(backend, PROMPTS)
    assert error(backend, model_of("hybrid"), [[3, 4, 5]]) < 1e-3


def test_a_bad_logit_or_an_error_in_the_model_fails_only_its_job(tmp_path):
    edit_tensors(
        saved(tmp_path, "granite") / "model.safetensors",
        lambda t: t["model.embed_tokens.weight"][96].fill_(1e6),
    )
    backend = backend_for(tmp_path, "float16")
    with pytest.raises(NumericalError, match="try bfloat16"):
        run(backend, [[3, 96, 4]])
    watch(backend, lambda tokens: [None][95 in tokens])
    with pytest.raises(ModelError, match="IndexError"):
        run(backend, [[95]])
    assert np.isfinite(run(backend, [[3, 4]])).all()


@pytest.mark.parametrize("family", ["mixtral", "gemma2"])
def test_layers_and_the_head_may_be_offloaded_to_disk(family, tmp_path, monkeypatch):
    pytest.importorskip("accelerate")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    on_disk = dict.fromkeys(["model.embed_tokens", "model.layers.1", "lm_head"], "disk")
    places = on_disk | dict.fromkeys(["model.layers.0", "model.norm", "model.rotary_emb"], "cpu")
    backend = backend_for(saved(tmp_path / "model", family), device_map=places)
    assert backend.model.head.weight.is_meta
    assert backend.forks_up_to
    assert error(backend, model_of(family)) < 1e-3
    assert list(tmp_path.glob("forkscore-*"))
    del backend
    gc.collect()
    assert not list(tmp_path.glob("forkscore-*"))


def lora_for(base, folder, targets):
    bitsandbytes()
    import peft

    torch.manual_seed(0)
    adapted = peft.get_peft_model(base, peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False))
    adapted.save_pretrained(folder, save_embedding_layers=False)
    return adapted.eval()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
@pytest.mark.parametrize(
    ("family", "targets"), [("granite", ["q_proj", "down_proj"]), ("gemma2", ["lm_head"])]
)
def test_an_adapter_is_applied(family, targets, tmp_path):
    base = AutoModelForCausalLM.from_pretrained(saved(tmp_path, family), attn_implementation="eager")
    adapted = lora_for(base, tmp_path, targets)  # beside the model, where transformers would find it too
    backend = backend_for(tmp_path, adapter=tmp_path)
    assert error(backend, adapted) < 1e-3
    assert error(backend_for(tmp_path), model_of(family)) < 1e-3 < error(backend, model_of(family))
    assert any("lora_" in name for name in backend.model.model.state_dict()) == (targets == ["lm_head"])


@pytest.mark.slow
def test_an_adapter_that_does_not_fit_the_model_is_refused(tmp_path):
    base, lora = saved(tmp_path / "base", "granite"), tmp_path / "lora"
    lora_for(AutoModelForCausalLM.from_pretrained(base), lora, ["q_proj", "v_proj"])
    for targets, message in (
        (["q_proj"], "unexpected.*v_proj"),
        (["q_proj", "v_proj", "k_proj"], "lacks.*k_proj"),
    ):
        edit_config(lora, "adapter_config.json", target_modules=targets)
        with pytest.raises(ModelError, match=message):
            backend_for(base, adapter=lora)


def dequantized(folder, **options):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, device_map="cpu", **options)
    return model.dequantize().float()


@pytest.mark.slow
def test_nf4_matches_its_dequantised_weights_asked_for_stored_or_adapted(tmp_path):
    bitsandbytes()
    plain, stored = saved(tmp_path / "plain", "llama"), tmp_path / "nf4"
    nf4 = {"quantization_config": BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")}
    AutoModelForCausalLM.from_pretrained(plain, device_map="cpu", **nf4).save_pretrained(stored)
    reference = dequantized(stored)
    for backend in backend_for(plain, quantize="nf4"), backend_for(stored):
        assert backend.info.quantized == "nf4"
        assert backend.info.weight_bytes < model_of("llama").get_memory_footprint() / 3
        assert backend.forks_up_to
        assert error(backend, reference) < 1e-3
    adapted = lora_for(reference, tmp_path / "lora", ["v_proj"])
    assert error(backend_for(stored, adapter=tmp_path / "lora"), adapted) < 1e-3


def test_a_quantised_wrapper_keeps_the_layers_that_its_list_skips(tmp_path):
    bitsandbytes()
    text = tiny("hybrid").config.to_dict() | {"hidden_size": 64, "num_hidden_layers": 2}
    text["layer_types"] = HYBRID["layer_types"][:2]
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1, "out_hidden_size": 64}
    config = AutoConfig.for_model("qwen3_5", text_config=text, vision_config=vision)
    AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path / "plain")
    skipped = ["lm_head", "model.visual", "model.language_model.layers.0.linear_attn"]
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", llm_int8_skip_modules=skipped)
    model = AutoModelForImageTextToText.from_pretrained(
        tmp_path / "plain", device_map="cpu", quantization_config=nf4
    )
    model.save_pretrained(tmp_path / "nf4")
    assert error(backend_for(tmp_path / "nf4"), model.dequantize(torch.float32), PROMPTS[:2]) < 1e-4


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({}, {"quantize": "int8"}, "nf4; got 'int8'"),
        ({"quantization_config": {"quant_method": "exl2"}}, {}, "quant_method, 'exl2'"),
        ({"quantization_config": {"quant_method": "fp8"}}, {"quantize": "nf4"}, "already in fp8"),
        ({"num_hidden_layers": 3}, {}, r"lacks tensors: model\.layers\.2"),
        ({"num_hidden_layers": 1}, {}, r"unexpected tensors: model\.layers\.1"),
        ({"intermediate_size": 64}, {}, "misshapen tensors: .*mlp"),
        ({"is_causal": False}, {}, "bidirectional"),
        ({"model_type": "unheard_of"}, {}, "unheard_of"),
        ({}, {"device_map": "nowhere"}, "nowhere"),
    ],
)
def test_what_would_be_misread_is_refused(changes, options, message, tmp_path):
    with pytest.raises(ModelError, match=message):
        backend_for(saved(tmp_path, "granite", **changes), **options)


def test_pickled_weights_are_refused(tmp_path):
    model_of("gpt2").config.save_pretrained(tmp_path)
    torch.save(model_of("gpt2").state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(ModelError, match="safetensors"):
        backend_for(tmp_path)


@pytest.mark.parametrize(
    ("family", "message"),
    [
        ("bert", "encoder-only"),
        ("t5", "encoder-decoder"),
        ("bart", "encoder-decoder"),
        ("vit", "no language"),
    ],
)
def test_other_kinds_of_model_are_refused_by_name(family, message, tmp_path):
    AutoConfig.for_model(family).save_pretrained(tmp_path)
    with pytest.raises(ModelError, match=f"'{family}'.*{message}"):
        Engine.load(tmp_path)


def test_remote_code_runs_only_when_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr("builtins.input", lambda *_: pytest.fail("it asked"))
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.Own"}
    folder, ran = saved(tmp_path / "model", "granite", model_type="own", auto_map=classes), tmp_path / "ran"
    (folder / "own.py").write_text(
        "from transformers import GraniteConfig, GraniteForCausalLM\n"
        f"open({str(ran)!r}, 'w').close()\n"
        "class OwnConfig(GraniteConfig):\n    model_type = 'own'\n"
        "class Own(GraniteForCausalLM):\n    config_class = OwnConfig\n"
    )
    for load in Engine.load, load_config:
        with pytest.raises(ModelError, match="--trust-remote-code"):
            load(folder)
    assert not ran.exists()
    assert error(backend_for(folder, trust_remote_code=True), model_of("granite")) < 1e-3
    assert ran.exists()


@pytest.mark.parametrize(
    ("family", "changes", "tokens"),
    [
        ("gpt2", {"n_positions": 77}, 77),
        ("mpt", {"max_seq_len": 99}, 99),
        ("gemma3", {"text_config": {"max_position_embeddings": 555}}, 555),
        ("mamba", {}, 32_768),
        (
            "qwen3",
            {"max_position_embeddings": 100, "rope_parameters": {"rope_type": "yarn", "factor": 4.0}},
            400,
        ),
    ],
)
def test_the_context_comes_from_any_config(family, changes, tokens, tmp_path):
    AutoConfig.for_model(family, **changes).save_pretrained(tmp_path)
    assert context(load_config(tmp_path)) == tokens
