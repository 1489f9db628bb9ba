//! A loop's time, and its wait for the model's API. All workers share one account, so they all wait together.

use std::time::{Duration, Instant, SystemTime};

use policy::Span;
use proxy::usage::ApiError;

use crate::agent_loop::budget::{Budget, Stop, StopReason};
use crate::agent_loop::state::LoopState;

/// The loop gives up if an API that names no time refuses every turn for this long.
const MAX_REFUSED_TIME: Duration = Duration::from_hours(24);

pub struct Clock {
    /// When this process started or resumed the loop.
    started: Instant,
    earlier: Duration,
    /// The time in earlier waits.
    waited: Duration,
    wait: Option<Wait>,
    /// The waits since the last iteration, and how long they were to be.
    series: (u32, Duration),
}

struct Wait {
    cause: &'static str,
    since: Instant,
    /// This is by the wall clock, which unlike the other goes on while a laptop sleeps.
    until: SystemTime,
}

impl Clock {
    pub fn resume(state: &LoopState) -> Self {
        let [earlier, waited] =
            [state.seconds, state.seconds_waited].map(|it| Duration::try_from_secs_f64(it).unwrap_or_default());
        Self { started: Instant::now(), earlier, waited, wait: None, series: Default::default() }
    }

    pub fn elapsed(&self) -> Duration {
        self.earlier.saturating_add(self.started.elapsed())
    }

    pub fn waited(&self) -> Duration {
        self.waited.saturating_add(self.wait.as_ref().map_or(Duration::ZERO, |wait| wait.since.elapsed()))
    }

    pub fn time_left(&self, budget: &Budget) -> Duration {
        let free = if budget.counts_waiting { Duration::ZERO } else { self.waited() };
        budget.time.saturating_sub(self.elapsed().saturating_sub(free))
    }

    /// Returns what the loop waits for, and how much longer.
    pub fn wait(&self) -> Option<(&'static str, Duration)> {
        let wait = self.wait.as_ref()?;
        Some((wait.cause, wait.until.duration_since(SystemTime::now()).ok()?))
    }

    /// Stops counting a wait that is over.
    pub fn update(&mut self) {
        if self.wait().is_none() {
            (self.waited, self.wait) = (self.waited(), None);
        }
    }

    pub fn note_iteration(&mut self) {
        self.series = Default::default();
    }

    /// Begins to wait after `error`, and returns whether the wait is new or longer. Fails if waiting can't help.
    pub fn begin_wait(&mut self, error: ApiError, budget: &Budget) -> Result<bool, Stop> {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let (cause, resets_in) = match error {
            // A box can name any time, so it is bounded by the longest limit that the providers have.
            ApiError::Limit { until } => (
                "rate limit",
                until.map(|it| Duration::from_secs(it).saturating_sub(now).min(Duration::from_hours(31 * 24))),
            ),
            ApiError::Unreachable => ("the model can't be reached", None),
            _ => ("the model's API is down", None),
        };
        let (times, so_far) = self.series;
        let time = wait_after(error, resets_in, times);
        // Other workers meet the same refusal, and that is no reason to wait longer.
        if self.wait().is_some_and(|(_, left)| resets_in.is_none_or(|it| it <= left + Duration::from_secs(1))) {
            return Ok(false);
        } else if resets_in.is_some() && budget.counts_waiting && time >= self.time_left(budget) {
            let text = format!(
                "the rate limit lasts another {}, which is past --max-time; after that: --resume",
                rounded_up(time)
            );
            return Err(StopReason::MaxTime.because(text));
        } else if so_far >= MAX_REFUSED_TIME {
            return Err(StopReason::Failing.because(format!("{cause}, as it has been for a day; to go on: --resume")));
        }
        self.series =
            (times.saturating_add(1), if resets_in.is_some_and(|it| it == time) { so_far } else { so_far + time });
        self.waited = self.waited();
        self.wait = Some(Wait { cause, since: Instant::now(), until: SystemTime::now() + time });
        Ok(true)
    }
}

/// How long to wait if there have been `times` waits just before. `resets_in` is the wait that the API asked for.
fn wait_after(error: ApiError, resets_in: Option<Duration>, times: u32) -> Duration {
    let doubled = |first: u64, most: u64| Duration::from_secs((first << times.min(10)).min(most));
    match (error, resets_in) {
        // Always wait a little, so that a reset time in the past does not make the loop spin.
        (_, Some(resets_in)) => resets_in.max(doubled(1, 15 * 60)),
        (ApiError::Limit { .. }, None) => doubled(30, 15 * 60),
        _ => doubled(5, 5 * 60),
    }
}

pub fn rounded_up(time: Duration) -> Span {
    Span(Duration::from_secs(time.as_secs().saturating_add(u64::from(time.subsec_nanos() > 0))))
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIMIT: ApiError = ApiError::Limit { until: None };

    #[test]
    fn a_limit_is_waited_out_and_never_polled_in_a_spin() {
        let wait = |error, resets_in: Option<u64>, times| {
            wait_after(error, resets_in.map(Duration::from_secs), times).as_secs()
        };
        assert_eq!([wait(LIMIT, Some(18_000), 0), wait(LIMIT, Some(0), 0), wait(LIMIT, Some(0), 4)], [18_000, 1, 16]);
        assert_eq!([wait(LIMIT, None, 0), wait(LIMIT, None, 1), wait(LIMIT, None, u32::MAX)], [30, 60, 900]);
        assert_eq!([0, 1, 99].map(|times| wait(ApiError::Outage, None, times)), [5, 10, 300]);
    }

    #[test]
    fn an_outage_is_waited_for_a_day_and_uses_none_of_the_default_time() {
        let time = Duration::from_hours(4);
        let mut budget =
            Budget { iterations: 1, time, counts_waiting: false, failures: 1, stalls: 1, cost: None, tokens: None };
        let mut clock =
            Clock::resume(&LoopState { seconds: 18_000.0, seconds_waited: 17_000.0, ..LoopState::default() });
        let waits = std::iter::from_fn(|| {
            let is_new = clock.begin_wait(ApiError::Outage, &budget).ok()?;
            assert!(is_new && clock.begin_wait(ApiError::Outage, &budget).is_ok_and(|is_new| !is_new));
            clock.wait.take()
        });
        assert_eq!(waits.count(), 293);
        assert!(clock.time_left(&budget) > Duration::from_hours(3));
        budget.counts_waiting = true;
        assert!(clock.time_left(&budget).is_zero());
    }
}
