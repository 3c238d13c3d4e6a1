version: 1
description: Read or write the objects in one folder of an S3 bucket
parameters:
  bucket:
    description: the bucket's name, with no s3:// and no path
    required: true
    pattern: '[A-Za-z0-9][A-Za-z0-9._-]{1,254}'
  prefix:
    description: the folders, such as runs/today, with no wildcard and no slash before them
    default: /
    not_empty: true
    pattern: '(?!s3:)(?:(?!\.\.?(?:/|$))[^/*]+(?:/|$))+'
  access: {description: "read, or write, which also reads and deletes", default: read, choices: [read, write]}
  region: {description: "the bucket's region at AWS, such as eu-west-1", pattern: '[a-z]+(?:-[a-z]+)+-[0-9]+'}
  hosts:
    description: the endpoints that take the bucket in the path, with no wildcard; by default AWS's
    default: [s3.amazonaws.com, "s3.${region}.amazonaws.com"]
    default_unless: bucket_hosts
    not_empty: true
    pattern: '[^*]+'
  bucket_hosts:
    description: the bucket's own hosts, for virtual-hosted requests, with no wildcard; by default AWS's
    default: ["${bucket}.s3.amazonaws.com", "${bucket}.s3.${region}.amazonaws.com"]
    default_unless: hosts
    not_empty: true
    pattern: '[^*]+'
  ports: {description: their ports, default: 443}
  credential: {description: of type aws_sigv4}
rules:
  # With the bucket in the path. On its own host, the bucket's name would be a part of the key.
  - name: read
    hosts: ${hosts}
    ports: ${ports}
    methods: [GET, HEAD]
    paths: ["/${bucket}", "/${bucket}/**"]
    when: >-
      (s3.action == "read" && s3.path.matches("^/" + ${bucket.regex} + "/" + ${prefix.folder})
      && s3.path.matches("^/" + ${bucket.regex} + "/[^/]")
      || s3.path.matches("^/" + ${bucket.regex} + "/?$")
      && (s3.action == "locate" || s3.action == "read" && request.method == "HEAD"
      || s3.action in ["read", "list"] && s3.prefix.matches("^" + ${prefix.folder})))
      && !request.host.matches("^" + ${bucket.regex} + "\\.s3[.-]")
    credential: ${credential}
  - name: write
    only_with: access=write
    hosts: ${hosts}
    ports: ${ports}
    methods: [GET, PUT, POST, DELETE]
    paths: ["/${bucket}", "/${bucket}/**"]
    when: >-
      s3.action in ["write", "delete"] && s3.path.matches("^/" + ${bucket.regex} + "/" + ${prefix.folder})
      && s3.path.matches("^/" + ${bucket.regex} + "/[^/]")
      && (s3.source == "" || s3.source.matches("^/" + ${bucket.regex} + "/" + ${prefix.folder}))
      && !request.host.matches("^" + ${bucket.regex} + "\\.s3[.-]")
    credential: ${credential}
  - name: delete-batch
    only_with: access=write
    hosts: ${hosts}
    ports: ${ports}
    methods: POST
    paths: ["/${bucket}", "/${bucket}/"]
    when: >-
      s3.action == "delete_batch"
      && s3.deleted.all(key, key.matches("^" + ${prefix.folder}) && !key.startsWith("/"))
      && !request.host.matches("^" + ${bucket.regex} + "\\.s3[.-]")
    credential: ${credential}
  # With the bucket in the host's name.
  - name: read-virtual
    hosts: ${bucket_hosts}
    ports: ${ports}
    methods: [GET, HEAD]
    when: >-
      (s3.action == "read" && s3.path.matches("^/" + ${prefix.folder})
      && s3.path.matches("^/[^/]")
      || s3.path.matches("^/?$")
      && (s3.action == "locate" || s3.action == "read" && request.method == "HEAD"
      || s3.action in ["read", "list"] && s3.prefix.matches("^" + ${prefix.folder})))
    credential: ${credential}
  - name: write-virtual
    only_with: access=write
    hosts: ${bucket_hosts}
    ports: ${ports}
    methods: [GET, PUT, POST, DELETE]
    when: >-
      s3.action in ["write", "delete"] && s3.path.matches("^/" + ${prefix.folder})
      && s3.path.matches("^/[^/]")
      && (s3.source == "" || s3.source.matches("^/" + ${bucket.regex} + "/" + ${prefix.folder}))
    credential: ${credential}
  - name: delete-batch-virtual
    only_with: access=write
    hosts: ${bucket_hosts}
    ports: ${ports}
    methods: POST
    paths: /
    when: >-
      s3.action == "delete_batch"
      && s3.deleted.all(key, key.matches("^" + ${prefix.folder}) && !key.startsWith("/"))
    credential: ${credential}
