version: 1
config:
  credentials:
    aws: {type: aws_sigv4, from: "env:KEYS", hosts: [s3.test, data.s3.test]}
  presets:
    - use: s3
      with: {bucket: data, prefix: work, access: write, hosts: s3.test, bucket_hosts: data.s3.test}
      credential: aws
tests:
  - {request: "GET https://s3.test/data/work/a.txt", expect: allow, rule: s3/read, credential: aws}
  - {request: "GET https://data.s3.test/work/a.txt", expect: allow, rule: s3/read-virtual, credential: aws}
  - {request: "GET https://s3.test/data?list-type=2&prefix=work%2F", expect: allow, rule: s3/read}
  - {request: "PUT https://s3.test/data/work/a.txt", expect: allow, rule: s3/write, credential: aws}
  - {request: "POST https://data.s3.test/work/a.txt?uploads", expect: allow, rule: s3/write-virtual, credential: aws}
  - request: POST https://s3.test/data?delete
    body: <Delete><Object><Key>work/a</Key></Object></Delete>
    expect: allow
    rule: s3/delete-batch
  - request: POST https://data.s3.test/?delete
    body: <Delete><Object><Key>work/a</Key></Object></Delete>
    expect: allow
    rule: s3/delete-batch-virtual
  - request: POST https://s3.test/data?delete
    body: <Delete><Object><Key>work/a</Key></Object><Object><Key>pay/a</Key></Object></Delete>
    expect: deny
  - request: PUT https://s3.test/data/work/a.txt
    headers: {x-amz-copy-source: data/pay/a}
    expect: deny
  - {request: "GET https://s3.test/data/work-private/a.txt", expect: deny}
  - {request: "GET https://data.s3.test/data/work/a.txt", expect: deny}
  - {request: "GET https://s3.test/data?list-type=2&prefix=work", expect: deny}
  - {request: "PUT https://s3.test/data/work/a.txt?acl", expect: deny}
  - {request: "GET https://s3.test/", expect: deny}
