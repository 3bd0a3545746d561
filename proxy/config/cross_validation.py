"""Detects errors that involve several settings: duplicates and routing loops."""

from collections.abc import Iterable, Iterator

from proxy.config.edge import GuardSettings
from proxy.config.model import SettingConflict, SettingPath
from proxy.config.routes import BindingSettings, RouteSettings
from proxy.config.settings import SourceSettings
from proxy.config.topic_patterns import patterns_overlap

_INDEXED_SETTINGS = ("queue", "to_queue", "exchange", "intercept")


class _SourceIndex[T: SourceSettings]:
    """Finds sources by the queues and exchanges that they name, so that no check is quadratic."""

    def __init__(self, sources: Iterable[T]) -> None:
        self._sources = list(sources)
        self._indexes: dict[tuple[str, str | None], list[int]] = {}
        for index, source in enumerate(self._sources):
            for key in (
                *((name, getattr(source, name, None)) for name in _INDEXED_SETTINGS),
                *(("bind", binding.exchange) for binding in getattr(source, "bind", ())),
                ("dead_letter", source.dead_letter.exchange),
            ):
                if key[1] is not None:
                    self._indexes.setdefault(key, []).append(index)

    def find_sources(self, **values: str | None) -> list[T]:
        """Return the sources in which any of these settings has its value, in their order."""
        indexes = {index for key in values.items() for index in self._indexes.get(key, ())}
        return [self._sources[index] for index in sorted(indexes)]


def find_conflicts(sources: dict[SettingPath, SourceSettings]) -> Iterator[SettingConflict]:
    """Yield duplicate names and queues, route loops and misrouted dead letters in `sources`."""
    routes = {path: source for path, source in sources.items() if isinstance(source, RouteSettings)}
    yield from _find_duplicates(sources)
    yield from _find_route_loops(routes)
    yield from _find_intercept_conflicts(routes)
    index = _SourceIndex(sources.values())
    for path, source in sources.items():
        yield from _find_dead_letter_conflicts(path, source, index)


def _find_duplicates(sources: dict[SettingPath, SourceSettings]) -> Iterator[SettingConflict]:
    names: set[str] = set()
    queue_users: dict[tuple[bool, str], str] = {}
    for path, source in sources.items():
        if source.name in names:
            yield (*path, "name"), f"another route, retry or guard is named {source.name!r}"
        names.add(source.name)
        if source.queue is not None:
            # A guard and a retry can share a service's queue.
            key = (isinstance(source, GuardSettings), source.queue)
            if key in queue_users:
                yield (*path, "queue"), f"{queue_users[key]!r} already uses this queue"
            queue_users.setdefault(key, source.name)


def _find_intercept_conflicts(
    routes: dict[SettingPath, RouteSettings],
) -> Iterator[SettingConflict]:
    index = _SourceIndex(routes.values())
    for path, route in routes.items():
        if not (name := route.intercept):
            continue
        for other in index.find_sources(
            bind=name, dead_letter=name, intercept=name, exchange=route.exchange
        ):
            if any(binding.exchange == route.intercept for binding in other.bind):
                message = f"{other.name!r} has this exchange in bind, which would bypass the route"
                yield (*path, "intercept"), message
            if other.dead_letter.exchange == route.intercept:
                yield (*path, "intercept"), f"this is the dead-letter exchange of {other.name!r}"
            if other is not route and other.intercept == route.intercept:
                yield (*path, "intercept"), f"{other.name!r} also intercepts this exchange"
            elif other is not route and other.intercept and other.exchange == route.exchange:
                message = f"{other.name!r} moves the bindings of {other.intercept!r} here too"
                yield (*path, "exchange"), message


def _binding_matches(binding: BindingSettings, exchange: str | None, pattern: str) -> bool:
    """Return whether `binding` may match a publish to `exchange` with a key in `pattern`."""
    return binding.exchange == exchange and (
        binding.exchange_type not in ("topic", "direct")
        or patterns_overlap(binding.routing_key, pattern)
    )


def _find_route_loops(routes: dict[SettingPath, RouteSettings]) -> Iterator[SettingConflict]:
    index = _SourceIndex(routes.values())
    for path, route in routes.items():
        patterns = [binding.routing_key for binding in route.bind] or ["#"]
        cycles = (_find_cycle(route, pattern, index) for pattern in patterns)
        if cycle := next(filter(None, cycles), None):
            target_key = "exchange" if route.exchange else "to_queue"
            through = " through " + ", ".join(map(repr, cycle[1:])) if cycle[1:] else ""
            message = f"route {route.name!r} forwards to its own inbound queue{through}"
            yield (*path, target_key), f"{message}, creating a loop"


def _find_cycle(
    start: RouteSettings, pattern: str, index: _SourceIndex[RouteSettings]
) -> list[str] | None:
    """Return the names of the routes that lead a key matching `pattern` back to `start`."""
    pending = [(start, [start.name])]
    visited = set()
    for route, route_names in pending:
        for next_route in index.find_sources(queue=route.to_queue, bind=route.exchange):
            if route.to_queue == next_route.queue or any(
                _binding_matches(binding, route.exchange, pattern) for binding in next_route.bind
            ):
                if next_route is start:
                    return route_names
                if next_route.name not in visited:
                    visited.add(next_route.name)
                    pending.append((next_route, [*route_names, next_route.name]))
    return None


def _find_dead_letter_conflicts(
    path: SettingPath, source: SourceSettings, index: _SourceIndex[SourceSettings]
) -> Iterator[SettingConflict]:
    """Yield the settings that would send the dead letters of `source` into regular traffic."""
    dead_letter = source.dead_letter
    queue_path, exchange_path = (*path, "dead_letter", "queue"), (*path, "dead_letter", "exchange")
    queue, exchange = dead_letter.queue, dead_letter.exchange
    for other in index.find_sources(queue=queue, to_queue=queue, exchange=exchange, bind=exchange):
        if dead_letter.queue == other.queue:
            yield queue_path, f"{other.name!r} consumes this queue, so dead letters would loop"
        if isinstance(other, RouteSettings) and dead_letter.queue == other.to_queue:
            yield queue_path, f"{other.name!r} forwards valid messages to this queue"
        if (
            isinstance(other, RouteSettings | GuardSettings)
            and dead_letter.exchange == other.exchange
        ):
            yield exchange_path, f"this is the target exchange of {other.name!r}"
        if isinstance(other, RouteSettings) and any(
            _binding_matches(binding, dead_letter.exchange, dead_letter.effective_routing_key)
            for binding in other.bind
        ):
            message = f"{other.name!r} is bound to this exchange, so dead letters would loop"
            yield exchange_path, message
