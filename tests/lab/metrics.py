"""Scraping a daemon that has `daemon.metrics`."""

import urllib.error
import urllib.request

from prometheus_client.parser import text_string_to_metric_families

from tests.lab.waiting import eventually

METRICS = "127.0.0.1:9470"  # in the lab's own namespace


def fetch(path):
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://{METRICS}{path}") as reply:
            return reply.status, reply.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


def metrics():
    """From a moment when every process answered."""
    return eventually(lambda: (found := _scrape()).get(("healthy",)) and found, 60)


def _scrape():
    samples = (sample for family in text_string_to_metric_families(fetch("/metrics")[1]) for sample in family.samples)
    return {(sample.name.removeprefix("gatekeeper_"), *sample.labels.values()): sample.value for sample in samples}
