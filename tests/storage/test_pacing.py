"""The work in flight follows the link. The link here is a model, with a clock of its own."""

import asyncio
import heapq
import resource

import pytest

import nra_reader
import nra_writer
from nra_reader.storage.http import settings
from nra_reader.storage.http.limiter import RequestLimiter
from nra_reader.storage.http.network import network
from nra_reader.storage.pacing import Pace
from nra_reader.training import Loader, read_ahead
from tests.support.servers import serve_folder


class ModelLink:
    """Answers `rate` requests a second in turn, and each answer then takes the round trip."""

    def __init__(self, rate, round_trip):
        self.rate = rate
        self.round_trip = round_trip
        self.now = self._free_at = 0.0
        self._under_way = []
        self.pace = Pace(192, 1024, lambda: self.now)

    def share_used(self, seconds):
        end = self.now + seconds
        answered = 0
        while self.now < end:
            while len(self._under_way) < self.pace.in_flight:
                self._free_at = max(self._free_at, self.now) + 1 / self.rate
                heapq.heappush(self._under_way, (self._free_at + self.round_trip, self.now))
            self.now, asked_at = heapq.heappop(self._under_way)
            self.pace.record(self.now - asked_at)
            answered += 1
        return answered / seconds / self.rate


@pytest.mark.parametrize(("rate", "round_trip"), [(300, 0.03), (3000, 0.03), (3000, 0.15), (3000, 0.3), (20_000, 0.03)])
def test_the_link_is_filled_and_no_queue_grows(rate, round_trip):
    link = ModelLink(rate, round_trip)
    link.share_used(2)
    assert link.share_used(5) > 0.98
    link.share_used(30)
    # A link that is full from the start never shows its round trip without the queue of the first requests.
    assert link.pace.in_flight <= min(2.1 * max(rate * round_trip, 192), 1024)


def test_a_refusal_halves_the_work_in_flight_for_a_while():
    link = ModelLink(3000, 0.15)
    link.share_used(3)
    before = link.pace.in_flight
    link.pace.back_off()
    link.share_used(20)
    assert link.pace.in_flight == before // 2
    for _ in range(9):
        link.pace.back_off()
    assert link.pace.in_flight == 192
    link.share_used(33)
    assert link.share_used(2) > 0.98


def test_the_limiter_follows_its_pace_within_one_call():
    pace = Pace(2, 8)
    running, most_running = set(), {}

    async def work(number):
        pace.in_flight = {10: 8, 60: 3}.get(number, pace.in_flight)
        running.add(number)
        most_running[number] = len(running)
        for _ in range(5):
            await asyncio.sleep(0)
        running.remove(number)
        return number

    async def run():
        return await RequestLimiter(pace).map(work, range(100))

    assert asyncio.run(run()) == list(range(100))
    assert [max(map(most_running.get, span)) for span in (range(10), range(10, 60), range(70, 100))] == [2, 8, 3]


def test_connections_stay_within_the_limit_on_open_files(monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (1024, 4096))
    assert [settings.connections(servers) for servers in (1, 2, 9)] == [(192, 512), (192, 256), (192, 192)]
    monkeypatch.setenv("NRA_CONNECTIONS", "7")
    assert settings.connections() == (7, 7)


def test_a_loader_tells_the_paces_and_its_order_does_not_depend_on_them(tmp_path, monkeypatch):
    class Erratic(Pace):
        def record(self, seconds):
            self.in_flight = 1 if self.in_flight == self.most else self.most
            told.append(self)

    told = []
    nra_writer.write([{"data": bytes([number]) * 20_000} for number in range(200)], tmp_path / "a.nra")
    expected = list(Loader(nra_reader.open(tmp_path / "a.nra"), 4))
    monkeypatch.setattr(read_ahead, "Pace", Erratic)
    with serve_folder(tmp_path) as server, nra_reader.open(f"{server.url}/a.nra") as data:
        monkeypatch.setattr(network().limiter(server.url), "pace", requests := Erratic(2, 8))
        assert list(Loader(data, 4)) == expected
    assert requests in told
    assert len(set(told)) == 2
