version: 1
description: Read a GitHub repository through git and the REST API, and push to some of its branches
parameters:
  repo: {description: "the repositories, as owner/name", default: "*/*"}
  push: {description: "the branches that may be pushed, as in agent/*", needs: repo}
  ask: {description: the branches that may be pushed once a person approves, needs: repo}
  host: {description: the host that git talks to, default: github.com}
  api_host: {description: the host of the REST API, default: api.github.com}
rules:
  - name: fetch
    hosts: ${host}
    ports: 443
    git: {repos: "${repo}", fetch: true}
    credential: ${credential}
  - name: push
    hosts: ${host}
    ports: 443
    git: {repos: "${repo}", push: "${push}"}
    credential: ${credential}
  - name: ask
    hosts: ${host}
    ports: 443
    git: {repos: "${repo}", push: "${ask}"}
    action: ask
    credential: ${credential}
  - name: api
    hosts: ${api_host}
    ports: 443
    methods: [GET, HEAD]
    paths: ["/repos/${repo}/**"]
    credential: ${credential}
