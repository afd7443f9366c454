"""The compose files, as Compose itself resolves them."""

import subprocess

import pytest

from tests.deploy.config_files import CLUSTER, image, resolved

PROFILES = ("cluster", "gpu", "metrics")


@pytest.fixture(scope="module")
def everything(tmp_path_factory):
    return resolved(tmp_path_factory.mktemp("compose"), *PROFILES, **CLUSTER)


def published(config):
    return {
        name: [f"{port['host_ip']}:{port['published']}" for port in service["ports"]]
        for name, service in config["services"].items()
        if "ports" in service
    }


@pytest.mark.parametrize(
    ("profile", "added"),
    [
        ("cluster", {"certs", "scheduler", "worker"}),
        ("gpu", {"certs", "scheduler", "gpu-worker"}),
        ("metrics", {"metrics-key", "prometheus"}),
    ],
)
def test_a_profile_adds_its_services_and_leaves_the_api_as_it_is(tmp_path, profile, added):
    plain, more = resolved(tmp_path)["services"], resolved(tmp_path, profile)["services"]
    assert (set(plain), set(more)) == ({"tensord"}, {"tensord", *added})
    assert more["tensord"] == plain["tensord"]


def test_only_the_api_and_prometheus_publish_ports_and_on_loopback(everything):
    assert published(everything) == {"tensord": ["127.0.0.1:8470"], "prometheus": ["127.0.0.1:9090"]}
    assert not any(service.get("network_mode") == "host" for service in everything["services"].values())


def test_variables_move_the_published_ports(tmp_path):
    config = resolved(tmp_path, "metrics", API_ADDRESS="0.0.0.0:443", PROMETHEUS_ADDRESS="127.0.0.2:9000")
    assert published(config) == {"tensord": ["0.0.0.0:443"], "prometheus": ["127.0.0.2:9000"]}


def test_the_api_takes_more_settings_from_a_file(tmp_path):
    api = resolved(tmp_path, settings={"TENSORD_MAX_QUEUE": 7})["services"]["tensord"]
    assert api["environment"]["TENSORD_MAX_QUEUE"] == "7"


def test_a_cluster_that_the_api_would_not_use_stops_at_its_certificates(tmp_path):
    certs = resolved(tmp_path, "cluster")["services"]["certs"]
    done = subprocess.run(certs["command"], env=certs["environment"], capture_output=True, text=True)
    assert done.returncode
    assert "a cluster needs TENSORD_SCHEDULER=scheduler:8786" in done.stderr


def test_dask_has_an_internal_network_that_only_the_api_shares(everything):
    members = {
        network: {name for name, service in everything["services"].items() if network in service.get("networks", ())}
        for network in everything["networks"]
    }
    assert members == {
        "default": {"tensord", "prometheus"},
        "cluster": {"tensord", "scheduler", "worker", "gpu-worker"},
    }
    assert everything["networks"]["cluster"]["internal"]


def test_each_secret_is_written_by_one_service_and_read_by_those_that_need_it(everything):
    def may_write(volume):
        return {
            name: not mount.get("read_only")
            for name, service in everything["services"].items()
            for mount in service["volumes"]
            if mount["source"] == volume
        }

    assert may_write("tls") == {"certs": True, **dict.fromkeys(("tensord", "scheduler", "worker", "gpu-worker"), False)}
    assert may_write("metrics-key") == {"metrics-key": True, "prometheus": False}


def test_no_service_has_privileges(everything):
    for service in everything["services"].values():
        assert (service["cap_drop"], service.get("user"), service.get("privileged")) == (["ALL"], None, None)
    assert image("cpu").user == image("cuda").user == "10001:10001"


def test_a_gpu_worker_has_the_cuda_image_and_the_gpus(everything):
    worker = everything["services"]["gpu-worker"]
    [gpus] = worker["deploy"]["resources"]["reservations"]["devices"]
    assert (worker["build"]["target"], gpus["driver"], gpus["capabilities"]) == ("cuda", "nvidia", ["gpu"])


def test_across_machines_dask_listens_on_the_address_given_and_has_no_default(tmp_path):
    files = "compose.yaml:machines.yaml"
    with pytest.raises(AssertionError, match="give this machine's address in the private network"):
        resolved(tmp_path, *PROFILES, COMPOSE_FILE=files)
    services = resolved(tmp_path, *PROFILES, COMPOSE_FILE=files, CLUSTER_ADDRESS="10.0.0.1")["services"]
    on_the_host = {
        name: service["command"] for name, service in services.items() if service.get("network_mode") == "host"
    }
    hosts = {name: command[command.index("--host") + 1] for name, command in on_the_host.items()}
    assert hosts == dict.fromkeys(("scheduler", "worker", "gpu-worker"), "10.0.0.1")
