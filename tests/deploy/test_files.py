"""Each file in deploy/ is read by its own tool or schema, and its `shardline` commands by our parser."""

import json
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import click
import kubernetes_validate
import pytest
import yaml
from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr
from ray.autoscaler._private.util import prepare_config, validate_config

from programs import from_conda_forge, installed
from serving import SHARDLINE
from shardline.main import shardline
from shardline_cluster.priority import NICENESS
from shardline_cluster.routers import ROUTER_RESOURCE
from shardline_cluster.state import ReplicaLimits
from shardline_workers.checkpoints.schemes import parse_scheme

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
DOCS = (ROOT / "docs/deploy-files.md").read_text()
CONFIG = "/etc/shardline/shardline.yaml"
KEYS = {"SHARDLINE_API_KEY": "api", "SHARDLINE_ADMIN_KEY": "admin", "GRAFANA_PASSWORD": "grafana"}


def parse(words):
    """The flags that `shardline` would run with."""
    program, *words = words
    assert Path(program).name == "shardline"
    command = shardline
    while isinstance(command, click.Group):
        command = command.commands[words.pop(0)]
    flags = command.make_context("shardline", words).params
    if command.name == "serve":  # it reads these two only as it starts
        flags |= {"replicas": ReplicaLimits.parse(flags["replicas"]), "quantize": parse_scheme(flags["quantize"])}
    return flags


def parse_serve(script, config=None, folder=None):
    """The one `shardline serve` in a script, with `config` as the text of its file."""
    [command] = re.findall(r"\S*shardline serve [^;&\n]*", script)
    if config:
        (folder / "config").write_text(config)
        command = command.replace(CONFIG, str(folder / "config"))
    return parse(shlex.split(command))


def check_shell(script):
    subprocess.run(["bash", "-n", "-c", script], check=True)


def test_the_dockerfile_parses_and_copies_all_that_the_wheel_needs():
    steps = pytest.importorskip("dockerfile", reason="Docker's parser has wheels only for x86-64").parse_file(
        str(DEPLOY / "Dockerfile")
    )
    for step in steps:
        if step.cmd == "RUN":
            check_shell(step.value[0])
    copied = {name for step in steps if step.cmd == "COPY" for name in step.value[:-1]}
    packages = {path.parent.parent.name for path in ROOT.glob("*/shardline*/__init__.py")}
    assert copied == {"pyproject.toml", "constraints.txt", "README.md", "LICENSE", *packages}
    assert any(step.cmd == "ENV" and step.value[:2] == (NICENESS, "0") for step in steps)
    last = {step.cmd: step for step in steps}
    assert last["CMD"].json
    flags = parse(last["CMD"].value)
    assert (flags["host"], str(flags["port"])) == ("0.0.0.0", *last["EXPOSE"].value)
    assert last["HEALTHCHECK"].value[-1].endswith(f":{flags['port']}/health")


@pytest.mark.parametrize("profile", ["cpu", "gpu"])
def test_compose_reads_its_file_and_the_services_find_each_other(profile):
    def compose(**variables):
        files = ["-f", DEPLOY / "compose.yaml", "--env-file", os.devnull]
        command = [*program, *files, "--profile", profile, "config", "--format", "json"]
        return subprocess.run(command, env={"PATH": os.environ["PATH"], **variables}, capture_output=True, text=True)

    plugin = (
        shutil.which("docker") and not subprocess.run(["docker", "compose", "version"], capture_output=True).returncode
    )
    program = ["docker", "compose"] if plugin else [from_conda_forge("docker-compose", "docker-compose>=2.24")]
    result = compose(**KEYS, ARGS="--quantize int8 --tp 2")
    assert (result.returncode, result.stderr) == (0, "")
    services = json.loads(result.stdout)["services"]
    assert set(services) == {profile, "prometheus", "grafana"}
    server, flags = services[profile], parse(services[profile]["command"])
    assert (flags["tp"], flags["host"], flags["routers"]) == (2, "0.0.0.0", 2)
    assert Path(server["build"]["context"], server["build"]["dockerfile"]).is_file()
    for service in services.values():
        assert all(Path(each["source"]).is_dir() for each in service["volumes"] if each["type"] == "bind")
        assert [port["host_ip"] for port in service["ports"]] == ["127.0.0.1"]

    [job] = yaml.safe_load((DEPLOY / "monitoring/prometheus.yml").read_text())["scrape_configs"]
    assert job["static_configs"][0]["targets"] == [f"{server['networks']['default']['aliases'][0]}:{flags['port']}"]
    assert job["authorization"]["credentials_file"] == f"/run/secrets/{services['prometheus']['secrets'][0]['source']}"
    [source] = yaml.safe_load((DEPLOY / "monitoring/grafana/datasources/prometheus.yml").read_text())["datasources"]
    assert source["url"] == f"http://prometheus:{services['prometheus']['ports'][0]['target']}"
    assert "SHARDLINE_API_KEY" in compose(**KEYS | {"SHARDLINE_API_KEY": ""}).stderr


def test_the_launchers_config_meets_rays_schema_and_has_a_gpu_for_each_rank():
    config = prepare_config(yaml.safe_load((DEPLOY / "ray-cluster.yaml").read_text()))
    validate_config(config)
    assert config["head_setup_commands"] == config["worker_setup_commands"] == []  # Ray's defaults install a nightly
    script = "\n".join(config["head_start_ray_commands"] + config["worker_start_ray_commands"])
    check_shell(script)
    flags, workers = parse_serve(script), config["available_node_types"]["gpu"]
    assert flags["detach"]
    assert flags["routers"] == config["available_node_types"]["head"]["resources"][ROUTER_RESOURCE] > 1
    assert flags["replicas"].most * flags["tp"] == workers["max_workers"] * workers["resources"]["GPU"]
    assert workers["max_workers"] <= config["max_workers"]


def test_the_kuberay_manifests_meet_the_schemas_of_kubernetes_and_of_rays_autoscaler(tmp_path):
    config, service, claim, cluster = yaml.safe_load_all((DEPLOY / "kuberay.yaml").read_text())
    head, routers, worker = (cluster["spec"]["headGroupSpec"], *cluster["spec"]["workerGroupSpecs"])
    pods = [{"apiVersion": "v1", "kind": "Pod", **group["template"]} for group in (head, routers, worker)]
    for each in (config, service, claim, *pods):
        kubernetes_validate.validate(each, "1.30", strict=True)
    for pod in pods:
        [container], volumes = pod["spec"]["containers"], {each["name"]: each for each in pod["spec"]["volumes"]}
        mounts = {each["mountPath"]: volumes[each["name"]] for each in container["volumeMounts"]}
        assert mounts["/dev/shm"]["emptyDir"]["medium"] == "Memory"

    [container] = head["template"]["spec"]["containers"]
    [secret] = (each["secretRef"]["name"] for each in container["envFrom"])
    assert secret != cluster["metadata"]["name"], "KubeRay keeps Ray's token in a Secret of that name"
    assert f"create secret generic {secret} " in DOCS
    check_shell(*container["args"])
    parse(container["lifecycle"]["preStop"]["exec"]["command"])
    flags = parse_serve(*container["args"], config["data"][Path(CONFIG).name], tmp_path)
    ports = {each["name"]: each["containerPort"] for each in container["ports"]}
    assert ports[service["spec"]["ports"][0]["targetPort"]] == flags["port"]
    assert ports[container["readinessProbe"]["httpGet"]["port"]] == flags["port"]
    assert head["template"]["spec"]["terminationGracePeriodSeconds"] > flags["shutdown_seconds"]

    cluster["metadata"]["namespace"] = "default"  # as Kubernetes would fill it in
    kinds = _derive_autoscaling_config_from_ray_cr(cluster)["available_node_types"]
    places = [
        kinds[name]["resources"][ROUTER_RESOURCE] for name in ("headgroup", *["routers"] * routers["minReplicas"])
    ]
    assert flags["routers"] == sum(places)
    labelled = [pod.get("metadata", {}).get("labels", {}) | {"ray.io/cluster": "shardline"} for pod in pods]
    assert [each == service["spec"]["selector"] for each in labelled] == [True, True, False]
    workers = kinds["gpu"]
    assert flags["replicas"].most * flags["tp"] == workers["max_workers"] * workers["resources"]["GPU"]


def test_systemd_verifies_the_unit_and_waits_for_the_drain(tmp_path):
    unit = (DEPLOY / "shardline.service").read_text()
    (tmp_path / "shardline.service").write_text(unit.replace("/opt/shardline/bin/shardline", SHARDLINE))
    analyze = installed("systemd-analyze", package="systemd")
    result = subprocess.run([analyze, "verify", tmp_path / "shardline.service"], capture_output=True)
    assert result.returncode == 0, result.stderr
    assert b"shardline" not in result.stdout + result.stderr  # a line that it ignores gets only a warning
    [config] = re.findall(rf"(?s){CONFIG} <<END\n(.*?)END", DOCS)
    flags = parse_serve(re.search("ExecStart=(.*)", unit)[1], config, tmp_path)
    assert int(re.search(r"TimeoutStopSec=(\d+)", unit)[1]) > flags["shutdown_seconds"]


def test_the_guides_commands_parse_and_it_says_how_each_file_was_checked():
    script = "".join(re.findall(r"(?s)```sh\n(.*?)```", DOCS)).replace("\\\n", "")
    check_shell(script)
    commands = re.findall(r"shardline (?:serve|admin|service|chat)\b[^'#\n]*", script)
    assert commands
    for command in commands:
        parse(shlex.split(command))
    checked = DOCS.partition("## What has been checked")[2]
    assert [path.name for path in DEPLOY.glob("[!.]*") if f"| `{path.name}" not in checked] == []
