"""`build_app`'s arguments, the files that give them, and the rules of scaling and routing."""

import os
import re
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
import yaml

from tests.support.servers import ROOT, eventually, slow
from tokenloom import LLM, Config, ConfigError
from tokenloom.engine.frontend.control_answers import sum_stats
from tokenloom.engine.models.checkpoint import Checkpoint
from tokenloom.rayapp import build_app
from tokenloom.rayapp.cluster.autoscaling import replicas_wanted
from tokenloom.rayapp.cluster.placement import Cluster, _has_gpu_node_type
from tokenloom.rayapp.cluster.registry import ReplicaInfo
from tokenloom.rayapp.config import GATEWAY, AppConfig, Autoscaling
from tokenloom.rayapp.gateway.router import Router

M = {"model": "m"}


@pytest.fixture
def deployments(monkeypatch):
    """By name, the ingress last, on a CPU head whose autoscaler can add GPUs."""
    from ray.serve._private.build_app import build_app as finalize

    cluster = Cluster([{"CPU": 8}], {"CPU": 8}, can_grow=True, can_add_gpus=True)
    monkeypatch.setattr(Cluster, "current", lambda: cluster)
    monkeypatch.setattr("tokenloom.rayapp.app._check_files", lambda plan: None)  # none has files
    return lambda args: {one.name: one for one in finalize(build_app(args), name="a").deployments}


@pytest.mark.parametrize(
    ("args", "names"),
    [
        (Config("m"), ["m"]),
        ({"models": [M | {"autoscaling": {"max_replicas": 3}}]}, ["m"]),
        (M | {"autoscaling": {"min_replicas": 0}}, ["m", GATEWAY]),
        (M | {"router": "prefix"}, ["m", GATEWAY]),
        (M | {"gateway": True}, ["m", GATEWAY]),
        ({"models": [Config("org/m"), M | {"served_model_name": "n"}]}, ["org_m", "n", GATEWAY]),
    ],
)
def test_there_is_a_gateway_only_where_one_is_needed(deployments, args, names):
    assert list(deployments(args)) == names


def test_a_models_version_changes_only_with_its_own_settings_or_files(deployments, tmp_path):
    def versions(*others, **settings):
        local = {"model": str(tmp_path), "served_model_name": "local", "prefill": {}} | settings
        found = deployments({"models": [local, M | {"logits_processors": {"a": slow}}, *others]})
        return [found[name]._deployment_config.version for name in ("m", "local", "local-prefill")]

    first = versions()
    (tmp_path / "training.log").touch()
    assert versions({"model": "another"}) == first and first[1] == first[2]
    changed = [versions(max_queued=5), versions(version=2), versions(prefill={"tp": 2})]
    (tmp_path / "model.safetensors").touch()
    changed.append(versions())
    assert {found[0] for found in changed} == {first[0]}
    assert len({found[1] for found in (first, *changed)}) == len(changed) + 1


def test_the_clusters_settings_reach_serve(deployments):
    large = M | {"tp": 4, "accelerator_type": "H100", "drain_timeout": 900}
    small = {"model": "n", "autoscaling": {"min_replicas": 0, "max_replicas": 8}}
    found = deployments({"models": [large, small, {"model": "cpu"}], "gpus_per_node": 2})
    bundles = {name: one._replica_config.placement_group_bundles for name, one in found.items()}
    assert bundles["m"][1:] == [{"CPU": 0.5, "GPU": 2, "accelerator_type:H100": 0.001}] * 2
    assert (bundles["n"][1], bundles["cpu"][1]) == ({"CPU": 0.25, "GPU": 1}, {"CPU": 0.25})
    scaling = found["n"]._deployment_config.autoscaling_config
    assert (scaling.min_replicas, scaling.max_replicas) == (0, 8)
    waits = [found[name]._deployment_config.graceful_shutdown_timeout_s for name in ("m", GATEWAY)]
    assert 900 < waits[0] < waits[1]


def test_settings_beside_models_are_each_ones_defaults():
    plan = AppConfig.of({"tp": 2, "models": [M, {"model": "n", "tensor_parallel_size": 4}]})
    assert [model.config.tp for model in plan.models] == [2, 4]


def test_a_cache_size_replaces_the_inherited_one_however_that_was_given():
    own = {"model": "n", "kv_cache_bytes": 1 << 20, "prefill": {"gpu_memory_utilization": 0.5}}
    m, n = AppConfig.of({"kv_cache_tokens": 64, "models": [M, own]}).models
    configs = m.config, n.config, n.prefill.config
    sizes = [(c.kv_cache_tokens, c.kv_cache_bytes, c.gpu_memory_utilization) for c in configs]
    assert sizes == [(64, None, None), (None, 1 << 20, None), (None, None, 0.5)]


@pytest.mark.parametrize(
    ("args", "says"),
    [
        ({"models": []}, "models must be a list"),
        ({"models": M}, "models must be a list"),
        ({"models": ["m"]}, r"models\[0\]: an entry must be a mapping"),
        ({"models": [M], **M}, "model cannot stand beside models"),
        ({"models": [M, M]}, r"models\[1\]: the name 'm' is taken"),
        ({"models": [{"model": "a/b"}, {"model": "a_b"}]}, "'a_b' is taken"),
        ({"models": [M | {"api_key": "sesame"}]}, "put it beside models"),
        ({"models": [M, {"model": "n", "autoscale": {}}]}, r"\[1\].*did you mean 'autoscaling'"),
        (M | {"apikey": "sesame"}, "did you mean 'api_key'"),
        (M | {"api_key": "open sesame"}, "api_key must be text"),
        (M | {"allow_no_key": True}, "'api' or 'all'"),
        (M | {"autoscaling": {"max_replica": 2}}, "did you mean 'max_replicas'"),
        (M | {"autoscaling": {"min_replicas": 2, "max_replicas": 1}}, "min_replicas <="),
        (M | {"autoscaling": {"min_replicas": True}}, "min_replicas must be an integer"),
        (M | {"autoscaling": {"target_kv_use": 80}}, "target_kv_use must be a number from"),
        (M | {"autoscaling": 3}, "autoscaling must be a mapping"),
        (M | {"drain_timeout": float("nan")}, "drain_timeout must be a number"),
        (M | {"router": "prefix", "prefix_cache": False}, "needs the prefix_cache"),
        (M | {"accelerator_type": "H100", "device": "cpu"}, "names a GPU"),
        (M | {"gpus_per_node": 0}, "gpus_per_node must be an integer above 0"),
        (M | {"accelerator_type": "H100\n"}, "must be one of Ray's names, such as H100, not"),
        (M | {"max_body_bytes": 10**30}, "an integer above 1023 and at most 1073741824, not"),
        (M | {"reader_timeout": 10**400}, "a number from 0.01 to 86400, not a huge number"),
        (M | {"router": ["load"]}, r"router must be 'load' or 'prefix', not \['load'\]"),
        (M | {"admin_key": ["sesame"]}, "admin_key must be text"),
        (M | {"admin_key": "sesame\n"}, "admin_key must be text"),
        (M | {"min_prompt_tokens": 5}, "unknown setting 'min_prompt_tokens'"),
        (M | {"build": "mine"}, "unknown setting 'build'"),
        (M | {"prefill": {"router": "load"}}, "prefill: router cannot differ"),
        (M | {"prefill": {"dtype": "float16"}}, "prefill: dtype cannot differ"),
        (M | {"prefill": {"tp": 0}}, "prefill: tp must be above 0"),
        (M | {"prefill": {"tpp": 2}}, "prefill: .*'tp'"),
        (M | {"prefill": True}, "prefill: it must be a mapping"),
        (M | {"prefill": {"min_prompt_tokens": 1}}, "prefill: min_prompt_tokens must be"),
        ({"models": [M | {"prefill": {}}, {"model": "m-prefill"}]}, "'m-prefill' is taken"),
    ],
)
def test_bad_arguments_are_refused_by_name(args, says):
    with pytest.raises(ConfigError, match=says) as caught:
        AppConfig.of(args)
    assert "sesame" not in str(caught.value)


@pytest.mark.parametrize("file", ["serve.yaml", "examples/rayservice.yaml"])
def test_the_serve_configs_build_and_ask_for_gpus(deployments, file):
    from ray._common.utils import import_attr
    from ray.serve.schema import ServeDeploySchema

    *_, config = yaml.safe_load_all((ROOT / file).read_text())
    config = yaml.safe_load(config["spec"]["serveConfigV2"]) if "spec" in config else config
    (application,) = ServeDeploySchema(**config).applications
    assert import_attr(application.import_path) is build_app
    assert deployments(application.args)["chat"]._replica_config.placement_group_bundles[1]["GPU"]


def test_cluster_yaml_is_valid_and_its_nodes_get_the_fast_proxy_without_splicing(tmp_path):
    import ray
    from ray.autoscaler._private.util import prepare_config, validate_config

    config = prepare_config(yaml.safe_load((ROOT / "cluster.yaml").read_text()))
    validate_config(config)
    assert config["available_node_types"]["gpu"]["min_workers"] == 0
    assert f":{ray.__version__.rpartition('.')[0]}." in config["docker"]["worker_image"]
    for command in config["head_setup_commands"] + config["worker_start_ray_commands"]:
        subprocess.run(["bash", "-n", "-c", command], check=True)
    make_keys, start = config["head_setup_commands"][-1], config["head_start_ray_commands"][-1]
    shown = 'env; "$RAY_SERVE_HAPROXY_BINARY_PATH" -v; cat "$RAY_SERVE_HAPROXY_BINARY_PATH"'
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    printed = subprocess.check_output(
        ["bash", "-c", f"{make_keys}; {start.partition('ray start')[0]} {shown}"],
        env={"HOME": tmp_path, "PATH": path}, cwd=ROOT, text=True,
    )  # fmt: skip
    for part in "_API_KEY=", "_ADMIN_KEY=", "HA_PROXY=1", "AFTER_S=86400", "HAProxy version", "-dS":
        assert part in printed


def run_on_a_node(command, home, **variables):
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    variables |= {"HOME": home, "PATH": path}
    return subprocess.check_output(["bash", "-c", command], env=variables, cwd=ROOT, text=True)


def test_cluster_yamls_workers_find_a_mounted_hugging_face_token(tmp_path):
    text = (ROOT / "cluster.yaml").read_text().replace("# ~/.hf-token:", "~/.hf-token:")
    config = yaml.safe_load(text)
    assert "~/.hf-token" in config["file_mounts"]
    (tmp_path / ".hf-token").write_text("hf_sesame\n")
    start = config["worker_start_ray_commands"][-1].partition("ray start")[0]
    show = "python -c 'import huggingface_hub; print(huggingface_hub.get_token())'"
    assert run_on_a_node(f"{start} {show}", tmp_path) == "hf_sesame\n"


def test_rayservice_yaml_asks_for_a_token_and_its_pods_get_the_keys_and_the_fast_proxy(tmp_path):
    claim, config = yaml.safe_load_all((ROOT / "examples/rayservice.yaml").read_text())
    cluster = config["spec"]["rayClusterConfig"]
    assert cluster["authOptions"] == {"mode": "token"} and cluster["rayVersion"]
    groups = cluster["headGroupSpec"], *cluster["workerGroupSpecs"]
    head, worker = (group["template"]["spec"]["containers"][0] for group in groups)
    assert (worker["args"], worker["envFrom"]) == (head["args"], head["envFrom"])
    cache = re.search(r"HF_HOME=(\S+)", (ROOT / "Dockerfile").read_text())[1]
    for pod in (group["template"]["spec"] for group in groups):
        (volume,), (mount,) = pod["volumes"], pod["containers"][0]["volumeMounts"]
        assert volume["persistentVolumeClaim"]["claimName"] == claim["metadata"]["name"]
        assert (mount["name"], mount["mountPath"]) == (volume["name"], cache)
    start = f"ulimit -S -n 1024; {head['args'][0]}"
    printed = run_on_a_node(start, tmp_path, KUBERAY_GEN_RAY_START_CMD="env; ulimit -n")
    connections = int(re.search(r"MAXCONN=(\d+)", printed)[1])
    assert "HA_PROXY=1" in printed and "timeout http-request" in printed
    assert int(printed.split()[-1]) > 2 * connections > 1024


def wanted(*replicas, queued=0, target=None):
    """Each replica is its report, or None if it has made none."""
    names = {name for report in replicas for name in report or ()}
    metrics = {name: {at: r[name] for at, r in enumerate(replicas) if r} for name in names}
    context = SimpleNamespace(
        running_replicas=range(len(replicas)), aggregated_metrics=metrics, total_num_requests=99,
        total_queued_requests=queued, target_num_replicas=target or len(replicas),
    )  # fmt: skip
    return replicas_wanted(context)[0]


def test_replicas_follow_the_highest_pressure_and_not_the_count_of_calls():
    idle = dict.fromkeys(("queued_tokens", "kv_use", "batch_use", "in_use"), 0)
    assert wanted(idle, idle) == 0 and wanted(idle, queued=1) == 1
    assert wanted(idle | {"in_use": 0.2}) == 1
    assert wanted(idle | {"queued_tokens": 2.5}, idle | {"kv_use": 1.1}) == 2.5
    assert wanted(idle | {"kv_use": 1.25}, idle | {"kv_use": 1.0, "batch_use": 1}) == 2.25
    assert wanted(idle, None) == 2 and wanted(target=3) == 3
    asleep = idle | {"asleep": 1}
    assert wanted(asleep, asleep) == 2 and wanted(asleep | {"queued_tokens": 9}) == 1


def test_pressure_counts_the_prompts_that_wait_and_the_blocks_that_are_held(tiny):
    scaling = Autoscaling(1, target_queued_tokens=50, target_kv_use=0.5, target_batch_use=1)
    with LLM(tiny("llama"), max_batch_size=2, kv_cache_tokens=1024, block_size=16) as llm:
        endless = {"ignore_eos": True, "logits_processor": slow, "max_tokens": 400}
        first = llm.submit([5] * 100, n=2, **endless)
        eventually(lambda: llm.stats()["running"] == 2)
        others = [llm.submit([6] * 75, n=2, **endless), llm.submit([7] * 30, **endless)]
        llm.pause_request(others[1].request_id)
        stats = llm.stats()
        found = scaling.pressures(stats, llm.request_stats())
        assert all(llm.cancel(future.request_id) for future in (first, *others))
    used = stats["kv"]["used_blocks"]
    assert found == {"queued_tokens": 75 / 50, "kv_use": used / 64 / 0.5, "batch_use": 2}
    assert used >= 7


def test_statistics_add_up_where_a_sum_means_something(llm):
    llm.generate("tea " * 20, max_tokens=2)
    one = llm.stats()
    both = sum_stats({"a": one, "b": one | {"weights_version": 7}})
    assert both["replicas"]["a"] is one and both.keys() == {*one, "replicas"}
    assert both["totals"]["ended"]["length"] == 2 * one["totals"]["ended"]["length"]
    gaps, own = both["totals"]["gap_seconds"], one["totals"]["gap_seconds"]
    assert (gaps["bounds"], gaps["counts"]) == (own["bounds"], [2 * n for n in own["counts"]])
    for part, name in ("kv", "hit_rate"), ("kv", "block_size"), ("limits", "max_model_len"):
        assert both[part][name] == one[part][name]
    assert both["weights_version"] == one["weights_version"]


class Routing:
    def __init__(self, by_prefix=True):
        self.router = Router(by_prefix)

    def to(self, loads, **fields):
        """The position of the replica that it goes to, under those loads."""
        for at, load in enumerate(loads):
            self.router.report(ReplicaInfo(str(at), "", "", "", ""), load)
        with self.router.lease(fields, self.router.candidates()) as target:
            return int(target.info.id)


def chat(*texts):
    return {"messages": [{"role": "user", "content": text} for text in texts]}


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (chat("Hi"), chat("Hi", "A long answer. " * 200, "More")),
        (chat([{"type": "text", "text": "Hi"}]), chat("Hi", "Hello", "More")),
        ({"prompt": "tea " * 100}, {"prompt": "tea " * 100 + "and cake " * 300}),
        ({"prompt": [5] * 100}, {"prompt": [[5] * 100 + [6] * 900, [7]]}),
    ],
)
def test_a_conversation_stays_unless_its_replica_is_overloaded(first, second):
    routing = Routing()
    assert routing.to([1, 0], **first) == routing.to([0, 4], **second) == 1
    assert routing.to([40, 60], **second) == 1
    for other in {"cache_salt": "mine"}, {"lora": "an adapter"}:
        assert routing.to([0, 1], **second, **other) == 0
    assert routing.to([0, 5], **second) == 0
    assert routing.to([1, 0], **second) == 1  # now both have it
    plain = Routing(by_prefix=False)
    assert [plain.to([0, 0], **first) for _ in range(4)] == [0, 1, 0, 1]


def test_an_adapters_id_alone_goes_where_its_tensors_went():
    routing, tensors = Routing(by_prefix=False), {"id": 1, "weights": [[0.5]], "config": [[0]]}
    assert routing.to([1, 0], lora=tensors) == routing.to([0, 99], lora={"id": 1}) == 1
    assert routing.to([0, 99], lora={"id": 1}, cache_salt="other") == 0
    assert routing.to([0, 99], lora=tensors) == routing.to([99, 0], lora={"id": 1}) == 0


def test_a_short_shared_start_attracts_nothing_and_no_input_breaks_the_router():
    routing = Routing()
    assert [routing.to([0, 0], **chat("Be brief.", name * 999)) for name in "abcd"] == [0, 1, 0, 1]
    assert routing.to([None, 9], **chat("Be brief.", "a" * 999)) == 1
    for odd in 5, [None], [[{}]], [{"content": [5, {"text": 10**5000}]}], "\ud800" * 300, {}:
        assert routing.to([0, None], messages=odd, prompt=odd, tools=odd, request_id=odd) == 0


def test_prefill_inherits_what_it_does_not_set_but_for_speculation():
    own = {"tensor_parallel_size": 2, "kv_cache_bytes": 1 << 20}
    given = {"tp": 4, "kv_cache_tokens": 64, "dtype": "float16", "speculation": {"method": "ngram"}}
    config = AppConfig.of(M | given | {"prefill": own}).models[0].prefill.config
    assert (config.tp, config.dtype, config.speculation) == (2, "float16", None)
    assert (config.kv_cache_bytes, config.kv_cache_tokens) == (1 << 20, None)


def test_both_sides_of_a_deterministic_split_must_sum_alike(tiny):
    def check(**prefill):
        given = {"model": tiny("llama"), "deterministic": True, "prefill": prefill}
        (plan,) = AppConfig.of(given).models
        plan.check(Checkpoint.open(plan.config))
        return plan.prefill.config

    assert check(pp=2).deterministic
    for name, value in ("tp", 2), ("accelerator_type", "H100"):
        with pytest.raises(ConfigError, match=f"needs prefill to have the model's {name}"):
            check(**{name: value})


def test_both_sides_of_a_split_must_apply_the_same_rope(tiny):
    def check(own, of_prefill, family="phi3-long"):
        given = {"model": tiny(family), "max_model_len": own}
        (plan,) = AppConfig.of(given | {"prefill": {"max_model_len": of_prefill}}).models
        plan.check(Checkpoint.open(plan.config))

    short = Checkpoint.open(Config(tiny("phi3-long"))).spec.attentions[0].rope.short_context
    check(short, short - 1), check(short + 2, short + 1)
    with pytest.raises(ConfigError, match=f"RoPE changes past {short} tokens"):
        check(short + 1, short)
    with pytest.raises(ConfigError, match="decoder-only"):
        check(64, 64, "t5")


def test_a_model_that_scales_to_zero_is_checked_at_deploy(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(Cluster, "current", lambda: Cluster([{"CPU": 8}], {"CPU": 8}, False))
    sleeping, model = {"autoscaling": {"min_replicas": 0}}, str(tiny("llama"))
    build_app(sleeping | {"model": model})
    shutil.copy(tiny("llama") / "config.json", tmp_path)
    for settings, says in (
        ({"model": "/no/such/model"}, "'/no/such/model' is not a folder"),
        ({"model": str(tmp_path)}, "has no .safetensors"),
        ({"model": model, "tokenizer": "/no/such/tokenizer"}, "/no/such/tokenizer"),
        ({"model": model, "speculation": {"method": "draft_model", "model": "/no"}}, "draft model"),
    ):
        with pytest.raises(ConfigError, match=says):
            build_app(sleeping | settings)


def test_no_rate_is_summed():
    def stats(reused, missed):
        counts = {"reused_blocks": reused, "missed_blocks": missed}
        cache = counts | {"hit_rate": reused / (reused + missed)}
        return {"kv": cache, "cross_kv": cache, "weights_version": 0}

    both = sum_stats({"a": stats(3, 1), "b": stats(2, 4)})
    assert both["kv"]["hit_rate"] == both["cross_kv"]["hit_rate"] == 0.5


def test_a_tenant_that_is_named_like_a_statistic_is_summed():
    one = {"weights_version": 0, "tenants": {"requests": {"bounds": 1, "hit_rate": 2}}}
    assert sum_stats({"a": one, "b": one})["tenants"] == {"requests": {"bounds": 2, "hit_rate": 4}}


def test_a_gateway_leaves_an_adapters_path_that_is_not_text_for_the_replica_to_refuse(deployments):
    assert len(deployments(M | {"gateway": True, "loras": {"a": {"path": "/a"}}})) == 2


def test_fp8_is_emulated_only_for_those_who_ask_for_a_cpu(tiny):
    given = {"model": tiny("qwen3"), "quantization": "fp8"}
    asked, left = (AppConfig.of(given | {"device": device}).models[0] for device in ("cpu", "auto"))
    asked.check(checkpoint := Checkpoint.open(asked.config))
    with pytest.raises(ConfigError, match="needs a GPU, and the cluster has none"):
        left.on_device("cpu").check(checkpoint)


def test_gpus_are_expected_where_ray_up_has_left_a_node_type_with_them(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert not _has_gpu_node_type()
    for text, expected in ("{}", False), ((ROOT / "cluster.yaml").read_text(), True):
        (tmp_path / "ray_bootstrap_config.yaml").write_text(text)
        assert _has_gpu_node_type() is expected
