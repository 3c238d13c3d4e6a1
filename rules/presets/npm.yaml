version: 1
description: Download packages with npm, pnpm or Yarn
parameters:
  hosts: {description: the registries' hosts, required: true}
  ports: {description: their ports, default: 443}
  path: {description: "the folder on those hosts that holds the registry, as in /repository/main", default: /**}
  download_hosts: {description: other hosts that the registries link or redirect to}
  credential: {description: for hosts}
rules:
  # Under /-/ lie accounts, tokens and teams. After a package's name, it leads to the tarballs.
  - name: packages
    hosts: ${hosts}
    ports: ${ports}
    methods: [GET, HEAD]
    paths: ${path}/**
    when: >-
      !request.path.contains("/-/")
      || request.path.matches("^/[^-].*/-/.*[.]tgz$")
      || request.path.matches("/-/(ping|npm/v1/keys|npm/v1/attestations/.+)$")
    credential: ${credential}
  # `npm install` posts the names and versions that it installed, and gets their advisories.
  - name: audit
    hosts: ${hosts}
    ports: ${ports}
    methods: POST
    paths: ["${path}/-/npm/v1/security/advisories/bulk", "${path}/-/npm/v1/security/audits/quick"]
    budget: {bytes: 10M/h}
    credential: ${credential}
  - name: downloads
    hosts: ${download_hosts}
    ports: [443, "${ports}"]
    methods: [GET, HEAD]
