//! How much more each sandbox may write.
//!
//! A sandbox may grow while it holds less than [`WEIGHT`] times what is still spare. So the largest
//! is stopped first, and however many grow, some room is left for a smaller one.

use std::time::Duration;

use crate::disk::Room;

const WEIGHT: u64 = 8;
/// What any sandbox may hold while the host has half of its floor left. It is enough to start.
const SMALL: u64 = 4 << 20;
/// Bytes a second, more than a host's sandboxes can write.
const FASTEST: f64 = 8e9;

/// The host's disk as a round found it.
#[derive(Debug, Clone, Copy)]
pub struct Outlook {
    pub room: Room,
    /// What sandboxes have written or reserved, and the host has not yet been asked for.
    pub owed: u64,
    /// How many were writing in bulk.
    pub growers: u64,
}

impl Outlook {
    pub fn spare(&self) -> u64 {
        self.room.above_floor().saturating_sub(self.owed)
    }

    pub fn growth(&self, held: u64) -> u64 {
        let share = self.spare().saturating_mul(WEIGHT).saturating_sub(held) / (WEIGHT + 1);
        let least = if self.room.free > self.room.floor / 2 { SMALL } else { 0 };
        (share / self.growers.max(1)).max(least.saturating_sub(held))
    }

    /// How long sandboxes need to write what is spare.
    pub fn holds_for(&self) -> Duration {
        Duration::from_secs_f64(self.spare() as f64 / FASTEST)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    fn outlook(free: u64, growers: usize) -> Outlook {
        Outlook { room: Room { free, floor: 256 * MIB }, owed: 0, growers: growers as u64 }
    }

    #[test]
    fn hogs_stop_short_of_the_floor_and_leave_room_for_a_smaller_one() {
        for count in [1, 2, 20] {
            let (mut free, mut hogs) = (10_000 * MIB, vec![0; count]);
            for _ in 0..1000 {
                let round = outlook(free, count);
                for held in &mut hogs {
                    let growth = round.growth(*held);
                    (free, *held) = (free - growth, *held + growth);
                }
            }
            assert!(hogs.iter().sum::<u64>() > 8600 * MIB, "{count} are stopped too soon");
            assert!(outlook(free, 0).growth(hogs[0]) < MIB);
            assert!(outlook(free, 0).growth(10 * MIB) > 40 * MIB, "{count} have left {free}");
        }
    }

    #[test]
    fn what_is_owed_is_not_given_again_and_the_last_of_the_floor_to_nobody() {
        let owing = Outlook { owed: 900 * MIB, ..outlook(1000 * MIB, 0) };
        assert_eq!([0, 5 * MIB].map(|held| owing.growth(held)), [SMALL, 0]);
        assert_eq!(outlook(100 * MIB, 0).growth(0), 0);
    }
}
