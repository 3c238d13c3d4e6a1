version: 1
config:
  credentials:
    cluster: {from: "env:TOKEN", hosts: k.test}
  presets:
    - use: kubernetes
      credential: cluster
      with:
        server: https://k.test
        namespaces: [dev, team-*]
        cluster_resources: nodes
        secrets: tls-*
        write: "*"
        write_sensitive: serviceaccounts
        ask: persistentvolumeclaims
        exec: ask
        port_forward: allow
        helm: write
tests:
  - {request: "GET wss://k.test/api/v1/namespaces/dev/pods?watch=1", expect: allow, rule: kubernetes/follow}
  - {request: "GET wss://k.test/api/v1/namespaces/dev/secrets?watch=1", expect: deny}
  - request: GET https://k.test/apis/apps/v1
    expect: allow
    rule: kubernetes/discovery
    credential: cluster
  - request: GET https://k.test/openapi/v3/apis/apps/v1
    expect: allow
    rule: kubernetes/discovery
    credential: cluster
  - {request: "GET https://k.test/logs/", expect: deny}
  - {request: "GET https://k.test/api/v1/pods", expect: deny}
  - request: POST https://k.test/apis/authorization.k8s.io/v1/selfsubjectaccessreviews
    expect: allow
    rule: kubernetes/self-review
    credential: cluster
  - {request: "POST https://k.test/apis/authorization.k8s.io/v1/subjectaccessreviews", expect: deny}
  - request: GET https://k.test/api/v1/namespaces/dev/pods
    expect: allow
    rule: kubernetes/read
    credential: cluster
  - request: GET https://k.test/api/v1/namespaces/team-a/pods/web/log
    expect: allow
    rule: kubernetes/follow
    credential: cluster
  - {request: "GET https://k.test/api/v1/namespaces/prod/pods", expect: deny}
  - {request: "GET https://k.test/api/v1/namespaces/dev2/pods", expect: deny}
  - {request: "GET https://k.test/api/v1/namespaces/dev/pods/web/proxy/", expect: deny}
  - {request: "GET https://k.test/api/v1/namespaces/dev/services/web/proxy", expect: deny}
  - {request: "GET https://k.test/apis/vms.test/v1/namespaces/dev/machines/a/console", expect: deny}
  - request: GET https://k.test/api/v1/nodes
    expect: allow
    rule: kubernetes/read-cluster
    credential: cluster
  - {request: "GET https://k.test/api/v1/nodes/a/proxy/pods", expect: deny}
  - {request: "GET https://k.test/api/v1/proxy/nodes/a", expect: deny}
  - request: GET https://k.test/api/v1/namespaces/dev/secrets/tls-web
    expect: allow
    rule: kubernetes/read-secrets
    credential: cluster
  - request: GET https://k.test/api/v1/namespaces/dev/secrets?fieldSelector=metadata.name=tls-web
    expect: allow
    rule: kubernetes/read-secrets
    credential: cluster
  - {request: "GET https://k.test/api/v1/namespaces/dev/secrets/db", expect: deny}
  - {request: "GET https://k.test/api/v1/namespaces/dev/secrets", expect: deny}
  - {request: "GET https://k.test/api/v1/watch/namespaces/dev/secrets", expect: deny}
  - request: PATCH https://k.test/apis/apps/v1/namespaces/dev/deployments/web/scale
    expect: allow
    rule: kubernetes/write
    credential: cluster
  - {request: "DELETE https://k.test/api/v1/namespaces/prod/pods/web", expect: deny}
  - {request: "PATCH https://k.test/api/v1/namespaces/dev", expect: deny}
  - {request: "PUT https://k.test/api/v1/namespaces/dev/finalize", expect: deny}
  - {request: "POST https://k.test/apis/rbac.authorization.k8s.io/v1/namespaces/dev/rolebindings", expect: deny}
  - {request: "POST https://k.test/apis/rbac.authorization.k8s.io/v1/clusterrolebindings", expect: deny}
  - {request: "POST https://k.test/api/v1/namespaces/dev/pods/web/proxy/", expect: deny}
  - {request: "PATCH https://k.test/api/v1/namespaces/dev/secrets/db", expect: deny}
  - request: POST https://k.test/api/v1/namespaces/dev/serviceaccounts
    expect: allow
    rule: kubernetes/write-sensitive
    credential: cluster
  - request: DELETE https://k.test/api/v1/namespaces/dev/persistentvolumeclaims/data
    expect: ask
    rule: kubernetes/ask
    credential: cluster
  - request: GET wss://k.test/api/v1/namespaces/dev/pods/web/exec?command=id
    expect: ask
    rule: kubernetes/exec
    credential: cluster
  - {request: "GET wss://k.test/api/v1/namespaces/prod/pods/web/exec?command=id", expect: deny}
  - request: PATCH https://k.test/api/v1/namespaces/dev/pods/web/ephemeralcontainers
    expect: ask
    rule: kubernetes/exec
    credential: cluster
  - request: GET wss://k.test/api/v1/namespaces/dev/pods/web/portforward
    expect: allow
    rule: kubernetes/port-forward
    credential: cluster
  - request: GET https://k.test/api/v1/namespaces/dev/secrets?labelSelector=name%3Dweb%2Cowner%3Dhelm
    expect: allow
    rule: kubernetes/helm-read
    credential: cluster
  - {request: "GET https://k.test/api/v1/namespaces/dev/secrets?labelSelector=owner!%3Dhelm", expect: deny}
  - {request: "GET https://k.test/api/v1/namespaces/dev/secrets?labelSelector=&labelSelector=owner%3Dhelm", expect: deny}
  - request: PUT https://k.test/api/v1/namespaces/dev/secrets/sh.helm.release.v1.web.v1
    expect: allow
    rule: kubernetes/helm-write
    credential: cluster
  - {request: "DELETE https://k.test/api/v1/namespaces/dev/secrets", expect: deny}
  - request: POST https://k.test/api/v1/namespaces/dev/serviceaccounts/robot/token
    expect: deny
    rule: kubernetes/no-tokens
  - request: POST https://k.test/apis/certificates.k8s.io/v1/certificatesigningrequests
    expect: deny
    rule: kubernetes/no-tokens
  - request: POST https://k.test/api/v1/namespaces/dev/pods/web/portforward
    headers: {upgrade: SPDY/3.1}
    expect: allow
    rule: kubernetes/port-forward
  - request: GET https://k.test/api/v1/namespaces/dev/pods
    headers: {Impersonate-Group: "system:masters"}
    expect: deny
    rule: kubernetes/no-impersonation
  - request: POST https://k.test/api/v1/namespaces/dev/secrets
    json: {metadata: {name: sh.helm.release.v1.web.v1}, type: helm.sh/release.v1}
    expect: allow
    rule: kubernetes/helm-create
  - request: POST https://k.test/api/v1/namespaces/prod/secrets
    json: {metadata: {name: sh.helm.release.v1.web.v1}}
    expect: deny
  - request: POST https://k.test/api/v1/namespaces/dev/secrets
    json: {metadata: {name: registry}, type: helm.sh/release.v1}
    expect: deny
  - request: POST https://k.test/api/v1/namespaces/dev/secrets
    json: {type: bootstrap.kubernetes.io/token}
    expect: deny
    rule: kubernetes/no-token-secrets
  - request: POST https://k.test/api/v1/namespaces/dev/secrets
    json: {type: kubernetes.io/service-account-token}
    expect: deny
    rule: kubernetes/no-token-secrets
