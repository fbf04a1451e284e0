//! How long to sleep between two polls of a future's event.
//!
//! A server's steps take about as long as those before them. So polls come quickly while a wait is
//! as old as recent ones were when they ended, and more slowly the further it is from that.

use std::time::Duration;

pub(super) const SHORTEST_PAUSE: Duration = Duration::from_micros(20);
pub(super) const LONGEST_PAUSE: Duration = Duration::from_millis(1);
/// How many of the latest waits count as recent.
const RECENT: usize = 16;

/// The lengths of recent waits.
#[derive(Default)]
pub(super) struct Pace {
    lengths: [Duration; RECENT],
    ended: usize,
    shortest: Duration,
    longest: Duration,
}

impl Pace {
    pub(super) fn note_end(&mut self, length: Duration) {
        self.lengths[self.ended % RECENT] = length;
        self.ended += 1;
        let lengths = self.lengths.iter().take(self.ended).copied();
        self.shortest = lengths.clone().fold(length, Duration::min);
        self.longest = lengths.fold(length, Duration::max);
    }

    /// The pause for a wait of this `age`. It is at most an eighth of that, and so is the delay.
    pub(super) fn pause(&self, age: Duration) -> Duration {
        let early = self.shortest.saturating_sub(age);
        let late = age.saturating_sub(self.longest);
        let distance = early.max(late).min(age);
        (distance / 8)
            .max(age / 1024)
            .clamp(SHORTEST_PAUSE, LONGEST_PAUSE)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How late a wait of `length` is seen to end, and after how many polls.
    fn wait(pace: &mut Pace, length: Duration) -> (Duration, u32) {
        let mut age = Duration::ZERO;
        let mut polls = 0;
        while age < length {
            age += pace.pause(age);
            polls += 1;
        }
        pace.note_end(age);
        (age - length, polls)
    }

    #[test]
    fn a_step_like_the_last_is_seen_at_once_with_few_polls() {
        let mut pace = Pace::default();
        let step = Duration::from_millis(15);
        for _ in 0..2 * RECENT {
            wait(&mut pace, step);
        }
        let (delay, polls) = wait(&mut pace, step);
        assert!(delay <= SHORTEST_PAUSE, "{delay:?}");
        assert!(polls < 100, "{polls}");
    }

    #[test]
    fn a_step_of_another_length_is_late_by_an_eighth_at_most() {
        let mut pace = Pace::default();
        for microseconds in [900_000, 400, 70_000, 3000, 5_000_000, 200] {
            let step = Duration::from_micros(microseconds);
            let (delay, _) = wait(&mut pace, step);
            assert!(delay <= LONGEST_PAUSE.min(step / 8), "{delay:?}");
        }
    }
}
