version: 1
description: Download packages with apt, over HTTP or HTTPS
parameters:
  hosts: {description: the archives' hosts, required: true}
  ports: {description: their ports, default: [80, 443]}
  download_hosts: {description: other hosts that the archives redirect to}
  credential: {description: "for hosts, over HTTPS only"}
# No rule has `paths`: for a flat archive apt asks for /./Release, which a rule that reads the path refuses.
rules:
  - name: https
    hosts: ${hosts}
    ports: ${ports}
    methods: [GET, HEAD]
    when: request.scheme == "https"
    credential: ${credential}
  - name: http
    hosts: ${hosts}
    ports: ${ports}
    methods: [GET, HEAD]
    when: request.scheme == "http"
  - name: downloads
    hosts: ${download_hosts}
    ports: [443, "${ports}"]
    methods: [GET, HEAD]
