"""The store's names and key, and the start of each program that uses it."""

SECRET_KEY = "canary/with+odd=characters%2F&more"
HOST = "s3.forge.test"
GLOBAL_HOST = "s3.amazonaws.com"  # in the lab's own zone
NAMES = ["plain", "a b", "a+b", "é/日本語/😀", "(1)!*'", "a=b&c,d;e:f@g$", "100%", "%2F%41", "a?b#c", '~[x]{y}^|`<>"']
PRELUDE = f"""
import boto3, botocore.config, urllib.error, urllib.parse, urllib.request
def client(endpoint="https://{HOST}", **options):
    settings = botocore.config.Config(retries={{"total_max_attempts": 1}}, **options)
    return boto3.client("s3", endpoint_url=endpoint, region_name="eu-west-1", config=settings)
def fetch(url, method="GET", data=None, headers={{}}):
    try:
        return urllib.request.urlopen(urllib.request.Request(url, data, headers, method=method)).read()
    except urllib.error.HTTPError as error:
        raise SystemExit(f"{{method}} {{url}}: {{error.read()}}")
s3, names = client(), {NAMES!r}
"""
