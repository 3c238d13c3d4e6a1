"""The clusters that a sandbox's kubeconfig lists."""

from contextlib import suppress

from msgspec.structs import replace

from gatekeeper.policy.cluster_schema import Cluster
from gatekeeper.policy.patterns.globs import filled
from gatekeeper.policy.sandbox_policy import SandboxPolicy


def clusters_of(policy: SandboxPolicy) -> tuple[Cluster, ...]:
    """The contexts of the sandbox's `kubernetes` presets. A name that two servers have is numbered."""
    found: dict[tuple[str, str], Cluster] = {}
    for rule in policy.rules():
        if (cluster := rule.spec.cluster) and (key := (cluster.context, cluster.server)) not in found:
            with suppress(ValueError):  # the rules then refuse its requests, and name the label
                cluster = replace(cluster, namespace=filled(cluster.namespace, policy.sandbox.labels))
            if earlier := sum(name == cluster.context for name, _ in found):  # k3s calls every context `default`
                cluster = replace(cluster, context=f"{cluster.context}-{earlier + 1}")
            found[key] = cluster
    return tuple(found.values())
