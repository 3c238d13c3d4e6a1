version: 1
description: Download Python packages with pip, uv or Poetry
parameters:
  hosts: {description: the indexes' hosts, required: true}
  ports: {description: their ports, default: 443}
  path: {description: "the folder on those hosts that holds the registry, as in /repository/main", default: /**}
  download_hosts: {description: other hosts that the indexes link or redirect to}
  credential: {description: for hosts}
rules:
  - name: index
    hosts: ${hosts}
    ports: ${ports}
    methods: [GET, HEAD]
    paths:
      - ${path}/**/
      - ${path}/**/simple/*
      - ${path}/**/*.html
      - ${path}/**/pypi/*/json
      - ${path}/**/pypi/*/*/json
    credential: ${credential}
  - name: files
    hosts: ${hosts}
    ports: ${ports}
    methods: [GET, HEAD]
    paths:
      - ${path}/**/*.whl
      - ${path}/**/*.metadata
      - ${path}/**/*.tar.*
      - ${path}/**/*.tgz
      - ${path}/**/*.zip
    credential: ${credential}
  - name: downloads
    hosts: ${download_hosts}
    ports: [443, "${ports}"]
    methods: [GET, HEAD]
