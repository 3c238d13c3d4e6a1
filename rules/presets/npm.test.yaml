version: 1
config:
  credentials: {npm: {from: "env:TOKEN", hosts: registry.test}}
  presets: [{use: npm, with: {hosts: registry.test, download_hosts: files.test}, credential: npm}]
tests:
  - {request: GET https://registry.test/greeting, expect: allow, rule: npm/packages, credential: npm}
  - {request: GET https://registry.test/@scope%2fgreeting, expect: allow, rule: npm/packages, credential: npm}
  - request: GET https://registry.test/@scope/greeting/-/greeting-1.0.0.tgz
    expect: allow
    rule: npm/packages
    credential: npm
  - request: GET https://registry.test/repository/main/greeting/-/greeting-1.0.0.tgz
    expect: allow
    rule: npm/packages
    credential: npm
  - {request: GET https://registry.test/-/npm/v1/keys, expect: allow, rule: npm/packages, credential: npm}
  - {request: PUT https://registry.test/@scope%2fgreeting, expect: deny}
  - {request: DELETE https://registry.test/greeting/-rev/1, expect: deny}
  - {request: GET https://registry.test/-/npm/v1/tokens, expect: deny}
  - {request: GET https://registry.test/%2d/npm/v1/tokens, expect: deny}
  - {request: GET https://registry.test/-/whoami, expect: deny}
  - request: POST https://registry.test/-/npm/v1/security/advisories/bulk
    expect: allow
    rule: npm/audit
    credential: npm
  - {request: POST https://registry.test/-/npm/v1/tokens, expect: deny}
  - {request: POST https://registry.test/-/v1/login, expect: deny}
  - {request: GET https://files.test/blobs/1a2b, expect: allow, rule: npm/downloads, credential: none}
  - {request: PUT https://files.test/blobs/1a2b, expect: deny}
