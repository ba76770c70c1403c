"""Which trials the tuner runs for one dtype and head size, and what it makes of their results."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from tqdm import tqdm

from cpattn_kernels.dispatch import dispatcher, preference, tuning
from cpattn_kernels.dispatch.tuning import Results, Timing
from cpattn_kernels.kernel import DIRECTIONS, WORK, Request, Settings

from . import trials
from .child import Lost, Raised

_GAIN = 0.99  # a setting must take less than this share of the time, or noise would choose it


class Search:
    """First every backend is checked and timed as it is. Then its settings are tried, one at a time.

    A backend that hangs or errs under any settings is out altogether, since its fault may be a race.

    Args:
        call: Runs a function of `trials`, and raises `Raised` or `Lost` if that fails.
    """

    def __init__(self, request: Request, size: trials.Size, call: Callable[..., Any]) -> None:
        self._request = request
        self._size = size
        self._call = call
        self._timings: dict[str, dict[Request, Timing]] = {}  # by backend and job
        self._failures: dict[str, str] = {}
        self._checked: list[tuple[str, Settings]] = []

    def _jobs(self, name: str) -> list[Request]:
        jobs = (self._request.for_job(work, direction) for work in WORK for direction in DIRECTIONS)
        return [job for job in jobs if dispatcher.is_candidate(name, job)]

    def _check_every_group(self, name: str, settings: Settings, request: Request) -> None:
        for group in request.groups:
            self._call(trials.check, name, settings, request._replace(groups=(group,)))

    def _check(self, name: str, settings: Settings) -> None:
        if (name, settings) not in self._checked:
            self._check_every_group(name, settings, self._request)
            self._checked.append((name, settings))

    def _time(self, name: str, settings: Settings, job: Request) -> Timing:
        return Timing(name, dict(settings), self._call(trials.milliseconds, name, settings, job, self._size))

    def _try_defaults(self, name: str, job: Request) -> Timing:
        is_first_job = (name, {}) not in self._checked
        self._check(name, {})
        if is_first_job and preference.BACKENDS[name].may_hang:  # its softcap is a kernel of its own
            self._check_every_group(name, {}, self._request._replace(features=frozenset(["softcap"])))
        return self._time(name, {}, job)

    def _try_settings(self, name: str, job: Request) -> Timing:
        best = self._timings[name][job]
        for setting, values in preference.BACKENDS[name].choices(job).items():
            for value in values:
                try:
                    timing = self._time(name, best.settings | {setting: value}, job)
                except Raised as error:
                    if "OutOfResources" in str(error):  # Triton's word for tiles that do not fit the chip
                        continue
                    raise
                if timing.milliseconds < _GAIN * best.milliseconds:
                    best = timing
        self._check(name, best.settings)
        return best

    def _go_through(self, name: str, attempt: Callable[[str, Request], Timing], progress: tqdm) -> None:
        for job in self._jobs(name):
            progress.set_postfix_str(f"{name}, {tuning.job(job)}")
            if name not in self._failures:
                try:
                    self._timings.setdefault(name, {})[job] = attempt(name, job)
                except (Raised, Lost) as error:
                    self._failures[name] = str(error).strip()[:300]
                    self._timings.pop(name, None)
            progress.update()

    def _results(self, is_complete: bool) -> Results:
        rankings: dict[str, list[Timing]] = {}
        for timings in self._timings.values():
            for job, timing in timings.items():
                rankings.setdefault(tuning.job(job), []).append(timing)
        for ranking in rankings.values():
            ranking.sort(key=lambda timing: timing.milliseconds)
        return Results(rankings, dict(self._failures), is_complete, list(self._request.groups))

    def run(self) -> Iterator[Results]:
        """The results so far, each time that they are fit to use."""
        names = [name for name in preference.BACKENDS if self._jobs(name)]
        tunable = [name for name in names if preference.BACKENDS[name].choices(self._request)]
        total = sum(len(self._jobs(name)) for name in (*names, *tunable))
        with tqdm(total=total, desc=tuning.shape(self._request), unit="job", leave=False) as progress:
            for name in names:
                self._go_through(name, self._try_defaults, progress)
            for name in tunable:
                yield self._results(is_complete=False)
                self._go_through(name, self._try_settings, progress)
        yield self._results(is_complete=True)
