"""Usage: fetch.py LIBRARY URL"""

import importlib
import ssl
import sys
import urllib.request

library, url = sys.argv[1:]
if library == "urllib":
    assert ssl.create_default_context().verify_flags & ssl.VERIFY_X509_STRICT
    print(urllib.request.urlopen(url).read().decode())
else:
    response = importlib.import_module(library).get(url)
    response.raise_for_status()
    print(response.text)
