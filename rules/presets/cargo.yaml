version: 1
description: Download crates through a sparse index
parameters:
  hosts: {description: the indexes' hosts, required: true}
  ports: {description: their ports, default: 443}
  path: {description: "the folder on those hosts that holds the registry, as in /repository/main", default: /**}
  download_hosts: {description: "the hosts under dl in each index's config.json, and those that they redirect to"}
  credential: {description: for hosts}
rules:
  # The web API is left out: /api/v1/me/tokens has the shape of an index file.
  - name: index
    hosts: ${hosts}
    ports: ${ports}
    methods: [GET, HEAD]
    paths: ${path}/**
    when: >-
      !request.path.contains("/api/v1/")
      && request.path.matches("/(config[.]json|[12]/[^/]{1,2}|3/[^/]/[^/]{3}|[^/]{2}/[^/]{2}/[^/]{4,})$")
    credential: ${credential}
  - name: crates
    hosts: ${hosts}
    ports: ${ports}
    methods: [GET, HEAD]
    paths: ["${path}/**/*/*/download", "${path}/**/*.crate"]
    credential: ${credential}
  - name: downloads
    hosts: ${download_hosts}
    ports: [443, "${ports}"]
    methods: [GET, HEAD]
