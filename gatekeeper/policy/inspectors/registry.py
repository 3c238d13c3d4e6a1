"""Every inspector. To add one, write its module and list it here."""

from gatekeeper.policy.inspectors import Inspector, form, git, graphql, kubernetes, mcp, package, s3, strict_json
from gatekeeper.policy.inspectors.model.inspector import ModelInspector

_ALL: tuple[type[Inspector], ...] = (
    kubernetes.KubernetesInspector,
    git.GitInspector,
    strict_json.JsonInspector,
    form.FormInspector,
    graphql.GraphqlInspector,
    mcp.McpInspector,
    ModelInspector,
    package.PackageInspector,
    s3.S3Inspector,
)

INSPECTORS = {inspector.name: inspector for inspector in _ALL}
INSPECTED = {name: variable for inspector in _ALL for name, variable in inspector.variables.items()}
INSPECTOR_OF = {name: inspector.name for inspector in _ALL for name in inspector.variables}
