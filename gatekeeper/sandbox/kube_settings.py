"""The kubeconfig that a sandbox is given. It holds no secret."""

import json
from collections.abc import Sequence

from gatekeeper.policy.cluster_schema import Cluster
from gatekeeper.sandbox.environment import TRUST_BUNDLE
from gatekeeper.sandbox.spec import HOME, Spec

_IN_HOME, _READ_ONLY = HOME / ".kube/config", "/etc/kubeconfig"
_USER = "gatekeeper"
_TOKEN = "added-by-gatekeeper"  # with none, kubectl would prompt for a user's name


def files(clusters: Sequence[Cluster], spec: Spec) -> dict[str, bytes]:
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
    return {_place(spec): json.dumps(document, indent=2).encode() + b"\n"}


def variables(clusters: Sequence[Cluster], spec: Spec) -> dict[str, str]:
    return {"KUBECONFIG": _place(spec)} if clusters else {}


def _place(spec: Spec) -> str:
    """In the home, where `kubectl config` can change it, unless that place is the host's."""
    is_given = spec.home or any(_IN_HOME.is_relative_to(each.target) for each in (*spec.mounts, *spec.copies))
    return _READ_ONLY if is_given else str(_IN_HOME)
