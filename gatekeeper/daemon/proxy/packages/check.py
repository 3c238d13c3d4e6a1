"""Holding one request to a registry to its rules' `packages`, as far as that takes more than its path."""

import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import NamedTuple, TypeGuard
from urllib.parse import quote, unquote

from cachetools import TTLCache

from gatekeeper.core import limits
from gatekeeper.core.errors import UpstreamFailed
from gatekeeper.daemon.proxy.packages.dates import IndexRequest, PublishDates, redirect_in
from gatekeeper.http.exchange import NO_BODY, Body, Origin, Response
from gatekeeper.http.transfer import HeldBody
from gatekeeper.pipeline.crossing import Crossing
from gatekeeper.pipeline.filters.holding import Holder, Room
from gatekeeper.pipeline.filters.indexes import for_whole_index, read_index, response_with, work_on_index
from gatekeeper.pipeline.request import RequestCrossing
from gatekeeper.pipeline.run import Pipeline
from gatekeeper.policy.host_rules import HostRules
from gatekeeper.policy.model import Refused, Request
from gatekeeper.policy.package_schema import Packages
from gatekeeper.policy.packages import npm_index
from gatekeeper.policy.packages.documents import Dates, RewrittenIndex, json_value
from gatekeeper.policy.packages.paths import UNKNOWN
from gatekeeper.policy.rules.registries.ages import MinAge
from gatekeeper.policy.rules.registries.places import Place
from gatekeeper.policy.rules.registries.terms import terms_of, unnamed_refusal

type _Rewrite = Callable[[Response, bytearray], Awaitable[tuple[Response, Body]]]
type _Terms = frozenset[tuple[Packages, bool]]  # a host's, each with whether it is only observed


class _Listing(NamedTuple):
    """A request whose response names versions, some of which may be too young. `place` is its index."""

    age: MinAge
    place: Place | None


class _Redirect(NamedTuple):
    """A registry's redirect of a request to `source` that passed under `terms`. With no `listing`, it is to a file."""

    source: Origin
    terms: _Terms
    listing: _Listing | None


class PackageCheck:
    """One sandbox's check of packages."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._recorder = pipeline.recorder
        self._dates = PublishDates(pipeline)
        self._room = Room()
        self._redirects = TTLCache[int, _Redirect](limits.REMEMBERED_REDIRECTS, limits.CACHED_DATES_SECONDS)
        self._has_redirects = False

    def takes(self, crossing: Crossing) -> TypeGuard[RequestCrossing]:
        if not isinstance(crossing, RequestCrossing):
            return False
        return (
            crossing.host_rules.matcher.judges_packages
            or isinstance(crossing.exchange, IndexRequest)
            or (self._has_redirects and _key(crossing.request) in self._redirects)
        )

    async def serve(self, crossing: RequestCrossing) -> None:
        """Refuse a file that is too young, or choose the filter for an index. Raises Refused or UpstreamFailed."""
        if isinstance(asking := crossing.exchange, IndexRequest):
            return self._hold(crossing, asking.ecosystem, partial(_only_read, asking), None)
        request, terms, now = crossing.request, terms_of(crossing.content), time.time()
        ages = [age for package, applying in terms.items() if (age := MinAge.of(package, applying, now))]
        listing = self._listing(request, ages)
        redirect = self._redirect_to(crossing)
        is_redirected, source = redirect is not None, redirect.listing if redirect else None
        if not is_redirected and (unnamed := terms.get(UNKNOWN)):
            self._refuse(crossing, Refused(unnamed_refusal(unnamed)), all(each.rule.observed for each in unnamed))
        if not is_redirected or source is not None:  # or else it is the file that has just passed
            await self._check_files(crossing, [age for age in ages if age.package.key])
        if not any(package.key for package in terms):
            listing = listing or source
        if listing is None or request.method == "HEAD":
            if is_redirected or any(package.name and applying for package, applying in terms.items()):
                crossing.package_filter = partial(self._noting_redirect, crossing, listing)
            return None
        listing = listing._replace(age=listing.age._replace(now=now))
        rewrite = self._index if listing.age.package.kind == "index" else self._tags
        accept = ",".join(request.values_of(b"accept"))
        return self._hold(crossing, listing.age.package.ecosystem, partial(rewrite, crossing, listing, accept), listing)

    def _redirect_to(self, crossing: RequestCrossing) -> _Redirect | None:
        """The redirect that a request follows, unless a reload has changed the terms under which it was given."""
        if (redirect := self._redirects.get(_key(crossing.request))) is None:
            return None
        rules = crossing.policy.for_host(redirect.source.host, redirect.source.port)
        return redirect if _terms_on(rules) == redirect.terms else None

    def _listing(self, request: Request, ages: list[MinAge]) -> _Listing | None:
        """The strictest of a request's readings as an index. One that is only observed is left as it is."""
        found = [age for age in ages if not age.package.key and not age.terms.rule.observed]
        age = max(found, key=lambda age: age.seconds, default=None)
        return age and _Listing(age, Place.of(request, age.package))

    async def _check_files(self, crossing: RequestCrossing, ages: list[MinAge]) -> None:
        """Of the packages that one file's name can be read as, the one whose index lists it gives its date."""
        by_file: dict[tuple[str, str], dict[str, MinAge]] = {}
        for age in ages:
            package = age.package
            file = package.key if package.ecosystem == "python" else str(package)
            by_file.setdefault((package.ecosystem, file), {}).setdefault(package.name, age)
        for readings in by_file.values():
            is_observed = all(age.terms.rule.observed for age in readings.values())
            try:
                await self._check_file(crossing, list(readings.values()))
            except Refused as refused:
                self._refuse(crossing, refused, is_observed)
            except UpstreamFailed:
                if not is_observed:
                    raise

    async def _check_file(self, crossing: RequestCrossing, readings: list[MinAge]) -> None:
        unlisted = []
        for age in readings:
            try:
                dates = await self._dates.listing(crossing, age)
            except Refused as refused:
                unlisted.append(refused)
                continue
            if objection := age.objection(dates[age.package.key]):
                raise Refused(objection)
            return
        raise unlisted[0]

    def _refuse(self, crossing: RequestCrossing, refused: Refused, is_observed: bool) -> None:
        if not is_observed:
            raise refused
        self._recorder.observed(crossing, refused.verdict, "package")

    def _hold(self, crossing: RequestCrossing, ecosystem: str, rewrite: _Rewrite, listing: _Listing | None) -> None:
        request, holder = crossing.request, Holder(self._room)

        async def whole(response: Response, body: Body) -> tuple[Response, Body]:
            data = await holder.read(response, body)
            if listing is not None and listing.age.package.kind != "index":
                holder.release()  # it is small, and the index that it needs must not wait for its room
            return await rewrite(response, data)

        def hold(response: Response, body: Body) -> tuple[Response, Body]:
            if 200 <= response.status < 300:
                return response, HeldBody(body, partial(whole, response, body))
            return self._noting_redirect(crossing, listing, response, body) if listing else (response, body)

        crossing.request = for_whole_index(request, ecosystem)
        crossing.package_filter, crossing.on_release = hold, holder.release

    def _noting_redirect(
        self, crossing: RequestCrossing, listing: _Listing | None, response: Response, body: Body
    ) -> tuple[Response, Body]:
        if onward := redirect_in(response, crossing.request):
            # The terms that matter are those of the registry at which a chain of redirects began.
            first = self._redirect_to(crossing) or _Redirect(crossing.origin, _terms_on(crossing.host_rules), listing)
            self._redirects[_key(onward)], self._has_redirects = first._replace(listing=listing), True
        return response, body

    async def _index(
        self, crossing: RequestCrossing, listing: _Listing, accept: str, response: Response, data: bytearray
    ) -> tuple[Response, Body]:
        age = listing.age
        index = await read_index(data, age.package.ecosystem)
        if listing.place is not None:
            self._dates.note(listing.place, age.package.name, index.dates)
        if objection := age.objection_to_all(index.dates):
            raise Refused(objection)
        return response_with(response, await work_on_index(lambda: index.rewritten(age.admits, accept)))

    async def _tags(
        self, crossing: RequestCrossing, listing: _Listing, accept: str, response: Response, data: bytearray
    ) -> tuple[Response, Body]:
        """npm's tags, or the manifest of its `latest`. Neither has dates, so the package's document gives them."""
        age, package = listing.age, listing.age.package
        tags = await work_on_index(lambda: npm_index.tags_in(data, is_manifest=package.kind == "latest"))
        latest = npm_index.key_of(str(tags.get("latest") or next(iter(tags.values()), "")))
        dates = await self._dates.listing(crossing, age._replace(package=package._replace(key=latest)))
        if objection := age.objection_to_all(dates):
            raise Refused(objection)
        mended = await work_on_index(lambda: npm_index.mended_tags(tags, _admitted(age, dates)))
        if package.kind == "tags":
            return response_with(response, RewrittenIndex(json_value(mended)))
        if age.admits(dates[latest]):
            return response_with(response, RewrittenIndex([bytes(data)]))
        headers = [(b"Location", quote(mended.get("latest", latest)).encode()), (b"Cache-Control", b"no-cache")]
        return Response.of(302, b"Found", [*headers, (b"Content-Length", b"0")]), NO_BODY


async def _only_read(asking: IndexRequest, response: Response, data: bytearray) -> tuple[Response, Body]:
    asking.dates = (await read_index(data, asking.ecosystem)).dates
    return response, NO_BODY


def _admitted(age: MinAge, dates: Dates) -> list[str]:
    return [version for version, published in dates.items() if age.admits(published)]


def _terms_on(rules: HostRules) -> _Terms:
    return frozenset((terms.spec, rule.observed) for rule, terms in rules.matcher.registries.terms.items())


def _key(request: Request) -> int:
    """The same for a link and the request that follows it, which may escape other characters. Links can be long."""
    return hash((request.scheme, request.host, request.port, unquote(request.target)))
