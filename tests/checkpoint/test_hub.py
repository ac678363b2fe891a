"""Getting a model from the hub or its cache: offline, in part, by revision, and when the hub fails."""

import json
import shutil
import socket
import subprocess
import sys
import threading

import pytest
from huggingface_hub import close_session, constants, hf_hub_download, snapshot_download

from engine import Engine, ModelError
from engine.checkpoint import hub_client
from engine.cli.inputs.cluster import pinned
from engine.deciders.decider import open_decider
from engine.errors import SettingError
from engine.files import ModelFiles, load_prompter
from tests.support.tuned import LORA, TUNED, put, text_of, under, weights_among

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"


@pytest.fixture
def hub(fake_hub):
    return fake_hub


@pytest.fixture
def go_silent(hub, monkeypatch):
    def start():
        hub.fault = "silent"
        hub.requests.clear()
        monkeypatch.setattr(hub_client, "DEADLINE_S", 0.6)
        monkeypatch.setattr(hub_client, "BRIEF_DEADLINE_S", 0.3)

    return start


@pytest.fixture
def closed_port():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        yield unheard.getsockname()[1]


def config_of(base, **changes):
    return {"config.json": json.loads((base / "config.json").read_text()) | changes}


def fill_as_transformers(name):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    AutoTokenizer.from_pretrained(name)
    AutoModelForCausalLM.from_pretrained(name)


def fetch_singly(hub, name, but=()):
    for path in hub.commits[name, hub.refs[name, "main"]].keys() - set(but):
        hf_hub_download(name, path)


@pytest.mark.parametrize("names", [["org/base"], ["org/base", "org/lora"], ["org/lora"]], ids="+".join)
def test_what_is_cached_needs_no_request(hub, go_silent, names, caplog):
    hub.publish("org/lora", LORA | TUNED | {"tokenizer.json": "unused"})
    first = ModelFiles.find(*names)
    go_silent()
    assert ModelFiles.find(*names) == first
    prompter = load_prompter(names[0], adapter=(*names, None)[1])
    assert text_of(prompter) == text_of(first.prompter(500))
    assert (hub.requests, caplog.messages) == ([], [])


@pytest.mark.slow
def test_a_command_answers_from_the_cache_behind_a_dead_socks_proxy(hub, closed_port, monkeypatch):
    ModelFiles.find("org/base")
    hub.requests.clear()
    monkeypatch.setenv("ALL_PROXY", f"socks5://127.0.0.1:{closed_port}")
    commit = hub.refs["org/base", "main"]
    options = [
        "--model",
        "org/base",
        "--revision",
        commit,
        "--no-tune",
        "--state",
        "Rain",
        "--noul",
        "q=Wet?",
    ]
    done = subprocess.run([sys.executable, "-m", "engine", "ask", *options], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert f"Loaded org/base@{commit} on" in done.stderr
    assert "noul" in json.loads(done.stdout)["answers"]["q"]
    assert hub.requests == []


def test_a_cache_with_only_the_needed_files_is_enough(hub, base, go_silent):
    snapshot_download("org/base", ignore_patterns=["generation_config.json", "trainer_state.json"])
    go_silent()
    with Engine.load("org/base", tune=False) as cached, Engine.load(base, tune=False) as whole:
        assert cached.setup == whole.setup
    assert hub.requests == []


TEMPLATE_APART = {"chat_template.jinja": "Apart {{ messages[-1].content }} Answer:"}
SPECIAL = {"special_tokens_map.json": {}, "tokenizer_config.json": {}} | TEMPLATE_APART
IN_SUBFOLDER = under("tuned", LORA) | {"decision.json": {"adapter": "tuned"}}
PARTIAL = [
    (TEMPLATE_APART, "chat_template.jinja"),
    (SPECIAL, "special_tokens_map.json"),
    (TUNED, "decision.json"),
    (TUNED, "decision_template.jinja"),
    (LORA, "adapter_config.json"),
    (LORA, "adapter_model.safetensors"),
    (IN_SUBFOLDER, "tuned/adapter_config.json"),
    ({}, "tokenizer.json"),
    ({}, "tokenizer_config.json"),
    ({}, "config.json"),
    ({}, WEIGHTS),
]


@pytest.mark.parametrize(("files", "lacking"), PARTIAL, ids=[case[1] for case in PARTIAL])
def test_a_needed_file_is_named_offline_and_fetched_online(hub, base, monkeypatch, files, lacking):
    ModelFiles.find("org/base")
    snapshot_download(hub.publish("org/part", files, like=base), ignore_patterns=lacking)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ModelError, match=rf"\({lacking} is not cached\): HF_HUB_OFFLINE"):
        ModelFiles.find("org/part")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    before = hub.fetched
    ModelFiles.find("org/part")
    assert hub.fetched - before == {f"org/part/{lacking}"}


def test_a_head_that_was_never_downloaded_is_still_refused(hub, base, go_silent):
    snapshot_download(hub.publish("org/odd", {"head.pt": "x"}, like=base), ignore_patterns="head.pt")
    go_silent()
    with pytest.raises(ModelError, match="own head"):
        ModelFiles.find("org/odd")


def test_transformers_cache_starts_offline_and_says_what_is_unknown(hub, base, go_silent, caplog):
    fill_as_transformers("org/base")
    hub.forget_listings()
    go_silent()
    with Engine.load("org/base", tune=False) as cached, Engine.load(base, tune=False) as whole:
        assert cached.setup == whole.setup
    assert "no list of the files of org/base" in caplog.text
    assert len(hub.requests) == 1


def test_transformers_cache_is_listed_once_at_its_own_commit(hub, base, go_silent):
    fill_as_transformers(hub.publish("org/tuned", TUNED, like=base))
    hub.forget_listings()
    hub.publish("org/tuned", like=base)
    assert text_of(load_prompter("org/tuned")).startswith("<s>Decide.")
    go_silent()
    assert ModelFiles.find("org/tuned").decision
    assert hub.requests == []


def finish_lookups():
    for thread in threading.enumerate():
        if thread.name == "hub":
            thread.join(10)


@pytest.mark.slow
def test_a_silent_hub_is_waited_for_once_and_heard_when_it_returns(hub, base, go_silent, monkeypatch, caplog):
    fill_as_transformers(hub.publish("org/tuned", TUNED, like=base))
    hub.forget_listings()
    go_silent()
    ModelFiles.find("org/tuned")
    assert "did not reply" in caplog.messages[-1]
    ModelFiles.find("org/tuned")
    assert "did not wait" in caplog.messages[-1]
    finish_lookups()
    hub.fault = None
    monkeypatch.setattr(hub_client, "DEADLINE_S", 15)
    ModelFiles.find("org/tuned")
    finish_lookups()
    assert ModelFiles.find("org/tuned").decision


def test_a_load_that_lacked_a_file_waits_for_the_hub_again(hub, monkeypatch):
    fetch_singly(hub, "org/base", but=["tokenizer.json"])
    with monkeypatch.context() as brief, pytest.raises(ModelError, match="did not reply"):
        hub.fault = "silent"
        brief.setattr(hub_client, "BRIEF_DEADLINE_S", 0.3)
        ModelFiles.find("org/base")
    hub.fault = None
    assert ModelFiles.find("org/base").has_tokenizer


UNLISTED = [case for case in PARTIAL if case[1] not in ("special_tokens_map.json", "adapter_config.json")]


@pytest.mark.parametrize(("files", "lacking"), [*UNLISTED, (IN_SUBFOLDER, WEIGHTS)])
def test_with_no_listing_a_file_in_doubt_is_not_done_without(hub, base, go_silent, files, lacking):
    ModelFiles.find("org/base")
    if files is LORA:
        hub.publish("org/part", files)
    else:
        hub.publish(
            "org/part", files | ({"decision_template.jinja": "x"} if files is IN_SUBFOLDER else {}), base
        )
    fetch_singly(hub, "org/part", but=[lacking])
    go_silent()
    with pytest.raises(ModelError, match=rf"\({lacking} is not cached\): .* did not reply"):
        ModelFiles.find("org/part")


@pytest.mark.parametrize("half_cached", [False, True])
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("silent", "did not reply in time"),
        ("gated", "gated. Accept its terms.*hf auth login"),
        (429, "rate-limited.*in 240 s"),
        (403, "refused access"),
        (503, r"is failing \(status 503"),
        ("offline", "HF_HUB_OFFLINE"),
        ("closed", "cannot be reached.*Check the network"),
        ("socks", "proxy"),
    ],
)
def test_a_failure_has_its_cause(
    hub, go_silent, closed_port, monkeypatch, request, fault, cause, half_cached
):
    if half_cached:
        load_prompter("org/base")
    if fault == "silent":
        go_silent()
    elif fault == "gated":
        hub.gated.add("org/base")
    elif fault == "offline":
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    elif fault == "closed":
        url = f"http://127.0.0.1:{closed_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(hub.url, url)
        request.addfinalizer((patch := pytest.MonkeyPatch()).undo)
        patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        patch.setattr(constants, "ENDPOINT", url)
    elif fault == "socks":
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("ALL_PROXY", f"socks5://127.0.0.1:{closed_port}")
        close_session()  # the shared client reads the proxy when it is made
        request.addfinalizer(close_session)
    else:
        hub.fault = fault
    with pytest.raises(ModelError, match=f"cannot get the model org/base.*{cause}"):
        Engine.load("org/base")


def test_a_wrong_name_is_told_from_a_wrong_revision(hub):
    with pytest.raises(ModelError, match=r"adapter org/none: .*no such repository.*private.*--adapter"):
        ModelFiles.find("org/base", "org/none")
    with pytest.raises(ModelError, match="org/base at v9: the hub has no such commit, tag or branch"):
        ModelFiles.find("org/base", revision="v9")
    with pytest.raises(ModelError, match=r"no such folder.*--model"):
        ModelFiles.find("./not/a/folder")


def test_a_cached_model_stays_at_its_commit_until_the_user_moves_it(hub, base):
    old = ModelFiles.find("org/base").source.commit
    hub.publish("org/base", TUNED, like=base)
    assert ModelFiles.find("org/base").source.commit == old
    assert pinned({"model": "org/base"})["revision"] == old
    hf_hub_download("org/base", "config.json")  # the manual's `hf download MODEL config.json`
    moved = ModelFiles.find("org/base")
    assert moved.decision and moved.source.commit == hub.refs["org/base", "main"] != old
    assert ModelFiles.find("org/base", revision=old).decision is None


@pytest.mark.parametrize("ref", ["v2", "refs/pr/1", None])
def test_a_revision_selects_the_commit_and_is_cached(hub, base, go_silent, ref):
    commit = hub.refs[hub.publish("org/base", TUNED, like=base, ref=ref), ref]
    assert ModelFiles.find("org/base", revision=ref or commit).source.commit == commit
    plain = load_prompter("org/base")
    go_silent()
    tuned = load_prompter("org/base", revision=ref or commit)
    assert text_of(tuned).startswith("<s>Decide.") and tuned.version != plain.version
    decider = open_decider("org/base", revision=ref or commit, tune=False)
    assert decider.setup.prompt == tuned.version
    decider.close()
    assert hub.requests == []


@pytest.mark.parametrize(("recorded", "taken"), [("old", "old"), (None, "main"), ("unsloth", "main")])
def test_an_adapters_revision_is_its_own_and_its_config_gives_the_bases(hub, base, recorded, taken):
    hub.publish("org/base", like=base, ref="old")
    settings = LORA["adapter_config.json"] | {"revision": recorded}
    hub.publish("org/lora", LORA | {"adapter_config.json": settings}, ref="v1")
    source = ModelFiles.find("org/lora", revision="v1").source
    assert (source.commit, source.folder.name) == (hub.refs["org/lora", "v1"], hub.refs["org/base", taken])


def test_a_revision_is_refused_where_it_would_pin_nothing(hub, base):
    for spec in base, hub.url, f"logprobs:org/base@{hub.url}", f"chat:m@{hub.url}":
        with pytest.raises(SettingError, match="revision: only for"):
            open_decider(spec, revision="v1")
    for revision in "", " ", "../x", "/x", 3:
        with pytest.raises(SettingError, match="commit, a tag or a branch"):
            load_prompter("org/base", revision=revision)
    assert pinned({"model": str(base)}) == {"model": str(base)}
    assert hub.requests == []


def test_only_a_download_shows_progress(hub, base, capsys):
    hub.publish("org/large", {WEIGHTS: "x" * 3_000_000}, like=base)
    ModelFiles.find("org/large")
    shown = capsys.readouterr()
    assert WEIGHTS in shown.err and "3.00M" in shown.err and "json" not in shown.err and not shown.out
    ModelFiles.find("org/large")
    assert tuple(capsys.readouterr()) == ("", "")


def stored_as(**stated):
    return {"quantization_config": stated}


def index_of(*names):
    return {INDEX: {"weight_map": dict.fromkeys(names, WEIGHTS)}}


MLX = {"bits": 4, "group_size": 64}
NVFP4 = {"format": "nvfp4-pack-quantized", "config_groups": {}}
FORMATS = [
    ({"quantization": MLX}, {}, "for MLX"),
    ({"quantization": MLX, "quantization_config": MLX}, {}, "for MLX"),
    ({"model_type": "qwen3_5"}, index_of("language_model.model.embed_tokens.weight"), "for MLX"),
    ({}, index_of("model.layers.0.mlp.switch_mlp.up_proj.weight"), "for MLX"),
    (stored_as(quant_method="awq", bits=4), {}, "as AWQ.*pip install"),
    (stored_as(quant_method="gptq", bits=4), {}, "as GPTQ.*pip install"),
    ({}, index_of("model.layers.0.mlp.up_proj.qweight"), "as GPTQ or AWQ"),
    (stored_as(quant_method="compressed-tensors", **NVFP4), {}, r"as compressed-tensors \(nvfp4"),
    (stored_as(quant_method="modelopt", quant_algo="NVFP4"), {}, r"as ModelOpt \(NVFP4"),
    ({}, {"hf_quant_config.json": {"quantization": {"quant_algo": "NVFP4"}}}, r"as ModelOpt \(NVFP4"),
    ({"text_config": stored_as(quant_method="exl3")}, {}, "as exl3"),
]


@pytest.mark.parametrize(("changes", "files", "named"), FORMATS)
def test_an_unreadable_format_is_named_before_the_download(hub, base, changes, files, named):
    files = files | config_of(base, **changes)
    for model in hub.publish("org/odd", files, like=base), put(base, files):
        with pytest.raises(ModelError, match=f"is stored {named}"):
            Engine.load(model)
    assert not weights_among(hub.fetched)


def test_a_server_may_hold_a_format_that_is_not_read_here(hub, base):
    assert load_prompter(hub.publish("org/awq", config_of(base, **stored_as(quant_method="awq")), like=base))


def test_mlx_is_known_by_its_convolution_whatever_the_names(hub, checkpoints, tmp_path):
    from safetensors.torch import load_file, save_file

    folder = shutil.copytree(checkpoints["hybrid"], tmp_path / "mlx")
    assert ModelFiles.find(folder)
    tensors = load_file(folder / WEIGHTS)
    save_file(
        {k: x.mT.contiguous() if "conv1d" in k else x.clone() for k, x in tensors.items()}, folder / "new"
    )
    (folder / "new").replace(folder / WEIGHTS)
    with pytest.raises(ModelError, match="for MLX"):
        ModelFiles.find(hub.publish("org/mlx", like=folder))
    assert not weights_among(hub.fetched)


@pytest.mark.parametrize("change", [{"trainable_token_indices": [0]}, {"lora_bias": True}], ids=str)
def test_a_lora_that_cannot_be_merged_is_named_before_the_download(hub, change):
    name = hub.publish("org/lora", LORA | {"adapter_config.json": LORA["adapter_config.json"] | change})
    with pytest.raises(ModelError, match=next(iter(change))):
        Engine.load(name)
    assert not weights_among(hub.fetched)
