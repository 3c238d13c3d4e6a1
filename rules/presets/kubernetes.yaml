version: 1
description: Read some namespaces of a Kubernetes cluster, as a context of your kubeconfig, but not their Secrets
parameters:
  context: {description: "the kubeconfig's context; by default its current one"}
  kubeconfig: {description: "its files; by default those in KUBECONFIG, or ~/.kube/config"}
  server: {description: "the API server's URL; by default the context's"}
  namespaces: {description: "the namespaces, as in dev or team-*; by default the context's", not_empty: true}
  cluster_resources: {description: "the resources to read across the cluster, as in nodes"}
  secrets: {description: "the Secrets to read, by name; * also lists them"}
  write: {description: "the resources to change, as in deployments, or *"}
  write_sensitive:
    description: what `write` leaves out
    choices: [secrets, serviceaccounts, roles, rolebindings]
  ask: {description: "the resources to change once a person approves, or *"}
  exec: {description: "exec, attach, cp and debug", choices: [allow, ask]}
  port_forward: {description: port-forward, choices: [allow, ask]}
  helm: {description: "the Secrets in which Helm keeps its releases", choices: [read, write]}
# gatekeeper fills in `server` with the host, and adds the port, the way there and the credential.
rules:
  - name: discovery
    hosts: ${server}
    methods: GET
    paths: [/api, /api/, /api/*, /apis, /apis/, /apis/*, /apis/*/*, /openapi/**, /version, /version/, /healthz, /livez, /readyz]
    when: kubernetes.resource == ""
    credential: ${credential}
  # `kubectl auth can-i` and `whoami`. The server stores nothing for them.
  - name: self-review
    hosts: ${server}
    methods: POST
    when: >-
      kubernetes.group in ["authorization.k8s.io", "authentication.k8s.io"] && kubernetes.name == ""
      && kubernetes.resource in ["selfsubjectaccessreviews", "selfsubjectrulesreviews", "selfsubjectreviews"]
    budget: {bytes: 10M/h}
    credential: ${credential}
  # Subresources are listed, since an extension's may open a console on a GET.
  # A line break stands for no namespace or no name, since only * matches that. An empty label would match "".
  - name: read
    hosts: ${server}
    methods: GET
    when: >-
      kubernetes.verb in ["get", "list", "watch"] && kubernetes.subresource in ["", "log", "scale", "status"]
      && kubernetes.resource != "secrets" && kubernetes.resource != ""
      && (kubernetes.namespace == "" ? "\n" : kubernetes.namespace).matches("^" + ${namespaces.regex} + "$")
    credential: ${credential}
  # Some libraries watch, and follow logs, over a WebSocket.
  - name: follow
    hosts: ${server}
    methods: GET
    websocket: true
    when: >-
      kubernetes.resource != "secrets"
      && (kubernetes.verb == "watch" && kubernetes.subresource == ""
        || kubernetes.verb == "get" && kubernetes.resource == "pods" && kubernetes.subresource == "log")
      && (kubernetes.namespace == "" ? "\n" : kubernetes.namespace).matches("^" + ${namespaces.regex} + "$")
    budget: {bytes: 10M/h}
    credential: ${credential}
  - name: read-cluster
    hosts: ${server}
    methods: GET
    when: >-
      kubernetes.verb in ["get", "list", "watch"] && kubernetes.subresource in ["", "scale", "status"]
      && kubernetes.resource != "secrets" && kubernetes.resource != ""
      && (kubernetes.namespace == "" || kubernetes.resource == "namespaces")
      && kubernetes.resource.matches("^" + ${cluster_resources.regex} + "$")
    credential: ${credential}
  - name: read-secrets
    hosts: ${server}
    methods: GET
    when: >-
      kubernetes.verb in ["get", "list", "watch"] && kubernetes.resource == "secrets" && kubernetes.subresource == ""
      && (kubernetes.namespace == "" ? "\n" : kubernetes.namespace).matches("^" + ${namespaces.regex} + "$")
      && (kubernetes.name == "" ? "\n" : kubernetes.name).matches("^" + ${secrets.regex} + "$")
    credential: ${credential}
  # A namespace's own labels say what its pods may do, so it is not among its resources.
  - name: write
    hosts: ${server}
    methods: [POST, PUT, PATCH, DELETE]
    when: >-
      kubernetes.verb != "proxy" && kubernetes.subresource in ["", "eviction", "resize", "scale"]
      && !(kubernetes.resource in ["namespaces", "secrets", "serviceaccounts", "roles", "rolebindings"])
      && kubernetes.namespace != "" && kubernetes.namespace.matches("^" + ${namespaces.regex} + "$")
      && kubernetes.resource.matches("^" + ${write.regex} + "$")
    credential: ${credential}
  - name: write-sensitive
    hosts: ${server}
    methods: [POST, PUT, PATCH, DELETE]
    when: >-
      kubernetes.verb != "proxy" && kubernetes.subresource == ""
      && kubernetes.namespace != "" && kubernetes.namespace.matches("^" + ${namespaces.regex} + "$")
      && kubernetes.resource.matches("^" + ${write_sensitive.regex} + "$")
    credential: ${credential}
  - name: ask
    description: It changes something in the cluster
    hosts: ${server}
    methods: [POST, PUT, PATCH, DELETE]
    when: >-
      kubernetes.verb != "proxy" && kubernetes.subresource in ["", "eviction", "resize", "scale"]
      && kubernetes.resource != "namespaces"
      && kubernetes.namespace != "" && kubernetes.namespace.matches("^" + ${namespaces.regex} + "$")
      && kubernetes.resource.matches("^" + ${ask.regex} + "$")
    action: ask
    credential: ${credential}
  - name: exec
    description: It runs a command in a pod, which can read that pod's Secrets and token
    hosts: ${server}
    websocket: true
    when: >-
      kubernetes.group == "" && kubernetes.resource == "pods"
      && kubernetes.subresource in ["exec", "attach", "ephemeralcontainers"]
      && kubernetes.namespace != "" && kubernetes.namespace.matches("^" + ${namespaces.regex} + "$")
    action: ${exec}
    credential: ${credential}
  - name: port-forward
    description: It opens a connection to a pod's port
    hosts: ${server}
    websocket: true
    when: >-
      kubernetes.group == "" && kubernetes.resource == "pods" && kubernetes.subresource == "portforward"
      && kubernetes.namespace != "" && kubernetes.namespace.matches("^" + ${namespaces.regex} + "$")
    action: ${port_forward}
    credential: ${credential}
  # The terms of a selector only narrow it. These are the ones that Helm writes.
  - name: helm-read
    only_with: helm
    hosts: ${server}
    methods: GET
    when: >-
      kubernetes.group == "" && kubernetes.resource == "secrets" && kubernetes.subresource == ""
      && (kubernetes.namespace == "" ? "\n" : kubernetes.namespace).matches("^" + ${namespaces.regex} + "$")
      && (kubernetes.verb == "get" && kubernetes.name.startsWith("sh.helm.release.v1.")
        || kubernetes.verb == "list" && "labelSelector" in request.query && request.query["labelSelector"].all(selector,
          selector.matches(r"^(\w+(=[\w.-]+| in \([\w,-]+\)),)*owner=helm(,\w+(=[\w.-]+| in \([\w,-]+\)))*$")))
    credential: ${credential}
  - name: helm-create
    only_with: helm=write
    hosts: ${server}
    methods: POST
    paths: /api/v1/namespaces/*/secrets
    when: >-
      kubernetes.namespace.matches("^" + ${namespaces.regex} + "$")
      && kubernetes.body_name.startsWith("sh.helm.release.v1.")
    credential: ${credential}
  - name: helm-write
    only_with: helm=write
    hosts: ${server}
    methods: [PUT, DELETE]
    when: >-
      kubernetes.group == "" && kubernetes.resource == "secrets" && kubernetes.subresource == ""
      && kubernetes.namespace != "" && kubernetes.namespace.matches("^" + ${namespaces.regex} + "$")
      && kubernetes.verb in ["update", "delete"] && kubernetes.name.startsWith("sh.helm.release.v1.")
    credential: ${credential}
  - name: no-impersonation
    hosts: ${server}
    when: kubernetes.impersonates
    action: deny
  - name: no-tokens
    hosts: ${server}
    when: >-
      kubernetes.group == "" && kubernetes.resource == "serviceaccounts" && kubernetes.subresource == "token"
      || kubernetes.group == "certificates.k8s.io" && kubernetes.verb in ["create", "update", "patch"]
    action: deny
  - name: no-token-secrets
    hosts: ${server}
    methods: [POST, PUT, PATCH]
    paths: [/api/v1/namespaces/*/secrets, /api/v1/namespaces/*/secrets/*]
    when: kubernetes.is_token_secret
    action: deny
