"""The clusters that a sandbox's kubeconfig lists."""

from contextlib import suppress

from msgspec.structs import replace

from gatekeeper.policy.cluster_schema import Cluster
from gatekeeper.policy.patterns.globs import filled
from gatekeeper.policy.sandbox_policy import SandboxPolicy


def clusters_of(policy: SandboxPolicy) -> tuple[Cluster, ...]:
    """The contexts of the sandbox's `kubernetes` presets. Of two with one name, the first counts."""
    found: dict[str, Cluster] = {}
    for rule in policy.rules():
        if (cluster := rule.spec.cluster) and cluster.context not in found:
            with suppress(ValueError):  # the rules then refuse its requests, and name the label
                cluster = replace(cluster, namespace=filled(cluster.namespace, policy.sandbox.labels))
            found[cluster.context] = cluster
    return tuple(found.values())
