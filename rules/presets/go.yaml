version: 1
description: Download Go modules from a proxy, and check them against a checksum database
parameters:
  hosts: {description: the module proxies' hosts, required: true}
  ports: {description: their ports, default: 443}
  path: {description: "the folder on those hosts that holds the registry, as in /repository/main", default: /**}
  download_hosts: {description: other hosts that the proxies redirect to}
  sum_hosts: {description: the checksum database's hosts}
  credential: {description: for hosts}
rules:
  - name: modules
    hosts: ${hosts}
    ports: ${ports}
    methods: [GET, HEAD]
    paths:
      - ${path}/**/@latest
      - ${path}/**/@v/list
      - ${path}/**/@v/*.info
      - ${path}/**/@v/*.mod
      - ${path}/**/@v/*.zip
    credential: ${credential}
  # go asks each proxy for the database first, and gives up on any refusal but 404 or 410.
  - name: proxied-sums
    hosts: ${hosts}
    ports: ${ports}
    methods: GET
    paths:
      - ${path}/sumdb/*/supported
      - ${path}/sumdb/*/latest
      - ${path}/sumdb/*/lookup/**
      - ${path}/sumdb/*/tile/**
    credential: ${credential}
  - name: sums
    hosts: ${sum_hosts}
    ports: [443, "${ports}"]
    methods: GET
    paths: [/**/latest, /**/lookup/**, /**/tile/**]
  - name: downloads
    hosts: ${download_hosts}
    ports: [443, "${ports}"]
    methods: [GET, HEAD]
