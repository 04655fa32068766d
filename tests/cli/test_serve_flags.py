"""How `tokenloom serve` reads vLLM's flags and `--config`. Nothing is started."""

import os
import re
import shlex
from importlib import metadata
from pathlib import Path
from unittest import mock

import pytest

from tokenloom import Config
from tokenloom.cli import main
from tokenloom.cli.serve import command, vllm_flags
from tokenloom.engine.models.checkpoint import Checkpoint
from tokenloom.rayapp import launcher
from tokenloom.rayapp.config import AppConfig, key_digest

DOCS = Path(__file__).parents[2] / "docs/migrating.md"


class Accepted(Exception):
    pass


def serve(line):
    """Return the engine's config, with `address`, `http` and `environment`, or the error."""
    with (
        mock.patch("sys.argv", ["tokenloom", "serve", *shlex.split(line)]),
        mock.patch.dict(os.environ),
        mock.patch.object(command.AppConfig, "of", side_effect=AppConfig.of) as of,
        mock.patch.object(launcher, "check_port", side_effect=Accepted) as check_port,
    ):
        try:
            main()
        except SystemExit as exit:
            return exit.code
        except Accepted:
            app = AppConfig.of(*of.call_args.args)
            found = {"address": check_port.call_args.args, "environment": dict(os.environ)}
            return vars(app.models[0].config) | vars(app.http_config) | found


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (
            "qwen -tp 2 --max-model-len 32K --language-model-only --reasoning-parser qwen3 "
            "--enable-auto-tool-choice --tool-call-parser qwen3_coder --mm-encoder-tp-mode data "
            """--speculative-config '{"method":"qwen3_next_mtp","num_speculative_tokens":2}'""",
            {
                "tp": 2,
                "max_model_len": 32768,
                "hf_overrides": {"language_model_only": True},
                "reasoning_parser": "qwen3",
                "tool_call_parser": "qwen3_xml",
                "speculation": {"method": "mtp", "num_speculative_tokens": 2},
            },
        ),
        (
            """qwen --rope-scaling '{"rope_type": "yarn", "factor": 2.0}' --max-model-len 65.5k""",
            {
                "hf_overrides": {"rope_scaling": {"rope_type": "yarn", "factor": 2.0}},
                "max_model_len": 65500,
            },
        ),
        (
            "qwen --default-chat-template-kwargs.enable_thinking false "
            """--override-generation-config '{"temperature": 0.6}'""",
            {
                "default_chat_template_kwargs": {"enable_thinking": False},
                "override_generation_config": {"temperature": 0.6},
            },
        ),
        (
            "oss --async-scheduling --no-enable-prefix-caching --generation-config vllm --seed 7 "
            "--cudagraph-capture-sizes 1 2 4 --kv-cache-dtype fp8_e4m3 -O3 -cc.mode=3 "
            "--spec-model team/oss-Eagle3 --spec-tokens 3 --reasoning-parser openai_gptoss",
            {
                "prefix_cache": False,
                "model_sampling_defaults": False,
                "kv_cache_dtype": "fp8",
                "speculation": {
                    "method": "eagle3",
                    "model": "team/oss-Eagle3",
                    "num_speculative_tokens": 3,
                },
                "reasoning_parser": None,
            },
        ),
        (
            "glm --speculative-config.method mtp --speculative-config.num_speculative_tokens 1 "
            "--tool-call-parser glm45 --reasoning-parser glm45 --served-model-name glm chat",
            {
                "speculation": {"method": "mtp", "num_speculative_tokens": 1},
                "tool_call_parser": "glm47",
                "served_model_name": ["glm", "chat"],
            },
        ),
        (
            "gemma --enable-lora --lora-modules sql=/a/b=c "
            """'{"name": "law", "path": "/d", "base_model_name": "gemma"}' """
            "--limit-mm-per-prompt.image 2 --allowed-media-domains a.test b.test --dtype half",
            {
                "loras": {"sql": "/a/b=c", "law": "/d"},
                "max_loras": 8,
                "media_hosts": ["a.test", "b.test"],
                "dtype": "float16",
            },
        ),
        (
            "deepseek --trust-remote-code -tp=8 -dp 1 -ep --tool-call-parser deepseek_v31 "
            "--max-model-len -1 -q awq_marlin --load-format safetensors --enable-lora "
            "--max-loras 2",
            {"tp": 8, "tool_call_parser": "deepseek_v3", "max_model_len": None, "max_loras": 2},
        ),
        ("e5 --runner pooling --hf-overrides.is_matryoshka true", {"task": "pooling"}),
        (
            "old --speculative-model [ngram] --ngram-prompt-lookup-max 3 --worker-use-ray "
            "--ngram-prompt-lookup-min 2 --lora-dtype auto --preemption-mode recompute",
            {"speculation": {"method": "ngram", "prompt_lookup_max": 3}},
        ),
        ("e5 --convert embed --runner pooling", {"task": "embed"}),
        (
            """ranker --runner pooling --hf_overrides '{"is_original_qwen3_reranker": true, """
            """"architectures": ["Qwen3ForSequenceClassification"], """
            """"classifier_from_token": ["no", "yes"]}'""",
            {"task": "score", "hf_overrides": None},
        ),
        (
            "--model=chart --host 0.0.0.0 --port=8080 --api-key sesame --enable-chunked-prefill "
            """--max_num_batched_tokens 2048 --allowed-origins '["https://a.test", "http://b"]' """
            "--gpu-memory-utilization 0.5 --kv-cache-memory-bytes 1G --uvicorn-log-level warning",
            {
                "model": "chart",
                "address": ("0.0.0.0", 8080),
                "api_key": key_digest("sesame"),
                "max_num_tokens": 2048,
                "allowed_origins": ("https://a.test", "http://b"),
                "kv_cache_bytes": 1 << 30,
                "gpu_memory_utilization": None,
            },
        ),
        (
            "--served-model-name a own --served-model-name b --no-prefix-cache",
            {"model": "own", "served_model_name": ["a", "b"], "prefix_cache": False},
        ),
    ],
)
def test_a_usual_line_for_vllm_becomes_our_settings(line, expected):
    found = serve(line)
    assert isinstance(found, dict), found
    assert {name: found.get(name) for name in expected} == expected


def test_paths_in_the_home_folder_are_expanded_before_ray_gets_another_home(monkeypatch):
    monkeypatch.setenv("HOME", "/home/ada")
    found = serve(
        "~/m --tokenizer ~/t --chat-template ~/c.jinja --lora-dir ~/d --lora-modules a=~/a b=hub/b "
        """--media-folders ~/x,~/y /z --spec-model ~/s --prefixes '{"p": "~"}'"""
    )
    expected = {
        "model": "/home/ada/m",
        "served_model_name": "~/m",
        "tokenizer": "/home/ada/t",
        "chat_template": "/home/ada/c.jinja",
        "lora_dir": "/home/ada/d",
        "loras": {"a": "/home/ada/a", "b": "hub/b"},
        "media_folders": ["/home/ada/x", "/home/ada/y", "/z"],
        "speculation": {"method": "draft_model", "model": "/home/ada/s"},
        "prefixes": {"p": "~"},
    }
    assert {name: found[name] for name in expected} == expected


@pytest.mark.parametrize("given", ["http://a,http://[::1]", """'["http://a", "http://[::1]"]'"""])
def test_an_origin_may_end_in_an_ipv6_address(given):
    assert serve(f"m --allowed-origins {given}")["allowed_origins"] == ("http://a", "http://[::1]")


def test_flags_without_an_effect_are_named_and_some_become_variables(capsys):
    found = serve("m --enforce-eager --swap-space 4 --download-dir /w --otlp-traces-endpoint c:1")
    assert "no effect here: --enforce-eager, --swap-space\n" in capsys.readouterr().err
    assert found["environment"].items() >= {
        ("HF_HUB_CACHE", "/w"),
        ("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "c:1"),
        ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "grpc"),
    }


@pytest.mark.parametrize(
    ("flags", "says"),
    [
        ("-dp 8", "--data-parallel-size '8' is not supported: for several replicas"),
        ("--ssl-certfile c.pem", "--ssl-certfile is not supported: put a load balancer"),
        ("--generation-config /folder", "as --override-generation-config"),
        ("--tokenizer-mode mistral", "--tokenizer-mode 'mistral' is not supported"),
        ("--enable-prompt-embeds", "--enable-prompt-embeds is not supported"),
        ("--quantization bitsandbytes", "quantization must be fp8, not 'bitsandbytes'"),
        ("--spec-method medusa", "not 'medusa'"),
        ("--api-key a b", "takes one key"),
        ("--tokenizer-revision v2", "unless it equals --revision"),
        ("--lora-modules /path", "must be NAME=PATH"),
        ("--max-modle-len 8", "unknown flag 'max-modle-len'; did you mean 'max-model-len'?"),
        ("--port --enforce-eager", "--port needs a value"),
        ("--prefix-cache=false", "takes no value; to turn it off, give --no-prefix-cache"),
        ("--enable-prefix-caching False", "give --no-enable-prefix-caching"),
        ("--calculate-kv-scales", "the checkpoint's scales apply"),
        ("--hf-overrides '{'", "--hf-overrides must be JSON"),
        ("other", "another follows"),
    ],
)
def test_what_would_change_behaviour_is_refused_by_name(flags, says):
    assert says in serve(f"m {flags}")


def test_every_refusal_has_a_way_out_and_is_in_the_docs():
    documented = set(re.findall(r"--[a-z0-9-]+", DOCS.read_text()))
    assert {vllm_flags.as_flag(name) for name in vllm_flags.REFUSED} <= documented
    takes_values = {name for name in vllm_flags.CHOICES if not vllm_flags.is_switch(name)}
    assert takes_values <= vllm_flags.REFUSED.keys()


def test_the_pooling_runner_makes_a_language_model_an_embedder(tiny):
    def pooling(flags):
        settings = serve(f"{tiny('llama')} {flags}")
        return Checkpoint.open(Config(settings["model"], task=settings.get("task"))).pooling

    assert pooling("") is None and pooling("--runner pooling") == pooling("--task embed")


@pytest.mark.parametrize("code", ["native", "transformers"])
def test_a_model_without_a_tower_takes_language_model_only(tiny, code):
    overrides = serve("m --language-model-only")["hf_overrides"]
    config = Config(tiny("llama"), hf_overrides=overrides, model_impl=code)
    assert Checkpoint.open(config).spec.vision is None


CONFIG = """\
# Both spellings of a name, and each way to write a value.
model: from-file
port: 9000
tensor-parallel-size: 4
max_model_len: 8k
served-model-name: [3.10, chat]
revision: 0123456
no-enable-prefix-caching: true
async-scheduling: true
enable-prompt-embeds: false
chat-template:
compilation-config: '{"mode": 3}'
speculative-config:
  method: ngram
  num_speculative_tokens: 2
  prompt_lookup_min: 2
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file_is_read_as_flags_which_override_it(tmp_path, encoding):
    (path := tmp_path / "serve.yaml").write_text(CONFIG, encoding, newline="\r\n")
    expected = {
        "model": "from-file",
        "address": ("127.0.0.1", 9000),
        "tp": 4,
        "max_model_len": 8000,
        "served_model_name": ["3.10", "chat"],
        "revision": "0123456",
        "prefix_cache": False,
        "speculation": {"method": "ngram", "num_speculative_tokens": 2},
    }
    assert expected.items() <= serve(f"--config {path}").items()
    expected |= {"model": "own", "tp": 2, "prefix_cache": True, "served_model_name": "x"}
    line = f"own --tp 2 --config={path} --prefix-cache --served-model-name x"
    assert expected.items() <= serve(line).items()


@pytest.mark.parametrize(
    ("text", "says"),
    [
        (None, "cannot read"),
        (b"- port", "must hold a mapping"),
        (b"port: 1\nprot: 2", "line 2: unknown flag 'prot'; did you mean 'port'?"),
        (b"tp: 1\ntensor-parallel-size: 2", "line 2: --tp has been given already"),
        (b"prefix-cache: maybe", "line 1: --prefix-cache must be true or false"),
        (b"tp: [1, 2]", "takes one value"),
        (b"tenants: [{name: a, key: sesame}]", "put the list in one"),
        (b"applications: []", "is for `serve deploy`"),
        (b"api-key: sesame: x", "line 1: this is not YAML"),
        (b"api-key: *sesame", "undefined alias; put quotes around the value"),
        (b"hf-token: !sesame!1", "undefined tag handle; put quotes"),
        (b"{api-key:sesame}", "unknown flag 'api-key:...'; did you mean 'api-key'?"),
        (b"prefixes: !!python/object/apply:os.getcwd []", "takes one value"),
        (b"prefixes: {a: !!python/name:os.sep ''}", "line 1: this is not YAML"),
        (b"revision: caf\xe9 ", "not YAML in UTF-8"),
    ],
)
def test_a_bad_config_file_is_refused_with_its_line_and_without_its_key(tmp_path, text, says):
    if text is not None:
        (tmp_path / "c.yaml").write_bytes(text)
    error = serve(f"m --config {tmp_path}/c.yaml")
    assert says in error and "c.yaml" in error and "sesame" not in error


def test_an_unknown_protocol_for_spans_is_refused_before_anything_starts(monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "http/json")
    assert "must be http/protobuf or grpc" in serve("m --otlp-traces-endpoint c:1")


def test_version_prints_that_of_the_installed_package(capsys):
    with mock.patch("sys.argv", ["tokenloom", "--version"]), pytest.raises(SystemExit, match="0"):
        main()
    assert capsys.readouterr().out == f"tokenloom {metadata.version('tokenloom')}\n"
