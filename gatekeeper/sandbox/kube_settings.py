"""The kubeconfig that a sandbox is given. It holds no secret."""

import json
from collections.abc import Sequence

from gatekeeper.policy.cluster_schema import Cluster
from gatekeeper.sandbox.environment import TRUST_BUNDLE

_FILE = "/etc/kubeconfig"
_USER = "gatekeeper"
_TOKEN = "added-by-gatekeeper"  # with none, kubectl would prompt for a user's name


def files(clusters: Sequence[Cluster]) -> dict[str, bytes]:
    if not clusters:
        return {}
    document = {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": clusters[0].context,
        "clusters": [
            {"name": each.context, "cluster": {"server": each.server, "certificate-authority": TRUST_BUNDLE}}
            for each in clusters
        ],
        "contexts": [
            {"name": each.context, "context": {"cluster": each.context, "user": _USER, "namespace": each.namespace}}
            for each in clusters
        ],
        "users": [{"name": _USER, "user": {"token": _TOKEN}}],
    }
    return {_FILE: json.dumps(document, indent=2).encode() + b"\n"}


def variables(clusters: Sequence[Cluster]) -> dict[str, str]:
    return {"KUBECONFIG": _FILE} if clusters else {}
