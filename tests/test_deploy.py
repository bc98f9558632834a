"""What KubeRay and systemd require of the files in deploy/, and no schema of theirs checks."""

from pathlib import Path

import yaml

DEPLOY = Path(__file__).parents[1] / "deploy"


def test_the_ray_head_names_every_port_that_kuberay_and_the_service_look_up():
    job, service = yaml.safe_load_all((DEPLOY / "kubernetes/kuberay.yaml").read_text())
    (head,) = job["spec"]["rayClusterSpec"]["headGroupSpec"]["template"]["spec"]["containers"]
    ports = {port["name"]: port["containerPort"] for port in head["ports"]}
    assert ports == {"gcs-server": 6379, "dashboard": 8265, service["spec"]["ports"][0]["targetPort"]: 8000}


def test_the_unit_may_write_and_run_code_wherever_it_caches():
    lines = (DEPLOY / "omni-orchestrate.service").read_text().splitlines()
    unit = dict(line.split("=", 1) for line in lines if "=" in line and not line.startswith("#"))
    environment = dict(setting.split("=") for setting in unit["Environment"].split())
    writable = {f"%S/{unit['StateDirectory']}", f"%C/{unit['CacheDirectory']}"}
    assert "HOME" in environment and set(environment.values()) <= writable == set(unit["ExecPaths"].split())
