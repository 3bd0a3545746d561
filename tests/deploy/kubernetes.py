"""A real API server on loopback. No pod runs, so `mount_volumes` simulates the kubelet."""

import base64
import contextlib
import json
import os
import secrets
import ssl
import urllib.request
import uuid

import trustme

from testkit.polling import wait_until
from testkit.ports import find_free_port
from tests.deploy.programs import run_program, run_server, write_yaml


@contextlib.contextmanager
def run_api_server(directory):
    """Yield environment variables that point helm and kubectl at this server only."""
    etcd_address, peer, server = (f"127.0.0.1:{find_free_port()}" for _ in range(3))
    token, authority = secrets.token_hex(), trustme.CA()
    authority.cert_pem.write_to_path(directory / "ca.pem")
    issued = authority.issue_cert("127.0.0.1")
    issued.private_key_pem.write_to_path(directory / "key.pem")
    issued.cert_chain_pems[0].write_to_path(directory / "cert.pem")
    (directory / "tokens").write_text(f"{token},admin,admin,system:masters\n")
    cluster = {"server": f"https://{server}", "certificate-authority": "ca.pem"}
    config = {
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    write_yaml(directory / "config", config).chmod(0o600)

    trust = urllib.request.HTTPSHandler(
        context=ssl.create_default_context(cafile=directory / "ca.pem")
    )
    client = urllib.request.build_opener(urllib.request.ProxyHandler({}), trust)
    client.addheaders = [("Authorization", f"Bearer {token}")]

    def is_ready():
        with contextlib.suppress(OSError), client.open(f"https://{server}/readyz", timeout=10):
            return True

    etcd = (
        f"--listen-client-urls=http://{etcd_address}",
        f"--advertise-client-urls=http://{etcd_address}",
        f"--listen-peer-urls=http://{peer}",
        "--unsafe-no-fsync",
    )
    api = (
        f"--etcd-servers=http://{etcd_address}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        f"--secure-port={server.split(':')[1]}",
        "--tls-cert-file=cert.pem",
        "--tls-private-key-file=key.pem",
        "--token-auth-file=tokens",
        "--authorization-mode=RBAC",
        "--service-account-issuer=test",
        "--service-account-key-file=key.pem",
        "--service-account-signing-key-file=key.pem",
        "--service-cluster-ip-range=10.0.0.0/24",
        "--endpoint-reconciler-type=none",
        "--disable-admission-plugins=ServiceAccount",  # No controller creates one.
    )
    with run_server(directory, "etcd", *etcd), run_server(directory, "kube-apiserver", *api):
        wait_until(is_ready, "the API server", timeout=150)
        yield {"HOME": str(directory), "KUBECONFIG": str(directory / "config")}


class Namespace:
    """A namespace that enforces the `restricted` Pod Security level."""

    def __init__(self, env):
        self.name, self._env = f"test-{uuid.uuid4().hex[:8]}", env
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        self.apply_object("Namespace", self.name, labels=labels)

    def run_helm(self, *arguments):
        return run_program("helm", "--namespace", self.name, *arguments, env=self._env)

    def run_kubectl(self, *arguments, **options):
        return run_program(
            "kubectl", "--namespace", self.name, *arguments, env=self._env, **options
        )

    def apply_object(self, kind, name, version="v1", labels=None, expect_failure=False, **fields):
        metadata = {"name": name, "labels": labels or {}}
        text = json.dumps({"apiVersion": version, "kind": kind, "metadata": metadata, **fields})
        return self.run_kubectl("apply", "-f", "-", input=text, expect_failure=expect_failure)

    def get_object(self, kind, name):
        return json.loads(self.run_kubectl("get", kind, name, "-o", "json"))

    def define_resource_type(self, group, version, kind):
        """Create a CustomResourceDefinition that accepts any content."""
        plural = f"{kind.lower()}s"
        open_schema = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
        served = {"name": version, "served": True, "storage": True}
        spec = {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{**served, "schema": {"openAPIV3Schema": open_schema}}],
        }
        name = f"{plural}.{group}"
        self.apply_object("CustomResourceDefinition", name, "apiextensions.k8s.io/v1", spec=spec)
        wait_until(
            lambda: name in self.run_kubectl("api-resources", f"--api-group={group}", "-o", "name")
        )

    def mount_volumes(self, pod, container, root):
        """Create or update the container's volumes under `root`."""
        volumes = {volume["name"]: volume for volume in pod["volumes"]}
        for mount in container["volumeMounts"]:
            files = self._read_volume_files(volumes[mount["name"]])
            target = root / mount["mountPath"].lstrip("/")
            assert "subPath" not in mount, "the kubelet never updates a subPath mount"
            _swap_volume_files(target, files)

    def _read_volume_files(self, volume):
        if "emptyDir" in volume:
            return {}
        if "secret" in volume:
            data = self.get_object("secret", volume["secret"]["secretName"])["data"]
            return {key: base64.b64decode(value) for key, value in data.items()}
        data = self.get_object("configmap", volume["configMap"]["name"]).get("data", {})
        items = volume["configMap"].get("items") or [{"key": key, "path": key} for key in data]
        return {item["path"]: data[item["key"]].encode() for item in items}


def _swap_volume_files(target, files):
    """Write a new hidden directory and replace the `..data` symlink, as the kubelet does."""
    data_directory = target / f"..{uuid.uuid4().hex}"
    data_directory.mkdir(parents=True)
    for path, content in files.items():
        (data_directory / path).parent.mkdir(parents=True, exist_ok=True)
        (data_directory / path).write_bytes(content)
    (target / "..next").symlink_to(data_directory.name)
    os.replace(target / "..next", target / "..data")
    existing = {entry.name for entry in target.iterdir() if entry.is_symlink()} - {"..data"}
    expected = {entry.name for entry in data_directory.iterdir()}
    for name in expected - existing:
        (target / name).symlink_to(f"..data/{name}")
    for name in existing - expected:
        (target / name).unlink()
