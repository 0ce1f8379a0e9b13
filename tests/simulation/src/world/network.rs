//! Connections: ordered while they last, and ended without notice.

use std::time::Instant;

use super::World;

pub(super) type PipeId = usize;

#[derive(Clone, Copy)]
pub(super) enum Way {
    /// Toward the center.
    Up,
    Down,
}

pub(super) struct Pipe {
    open: bool,
    /// When each way's last message arrives.
    clear_at: [Instant; 2],
}

impl World {
    pub(super) fn open_pipe(&mut self) -> PipeId {
        self.pipes.push(Pipe { open: true, clear_at: [self.now; 2] });
        self.pipes.len() - 1
    }

    pub(super) fn is_open(&self, pipe: PipeId) -> bool {
        self.pipes[pipe].open
    }

    /// Loses all that is on its way. Returns whether the pipe was open.
    pub(super) fn cut(&mut self, pipe: PipeId) -> bool {
        std::mem::take(&mut self.pipes[pipe].open)
    }

    /// Nothing sent from now on arrives before `until`, as when the other end stops reading.
    pub(super) fn stall(&mut self, pipe: PipeId, way: Way, until: Instant) {
        let clear_at = &mut self.pipes[pipe].clear_at[way as usize];
        *clear_at = until.max(*clear_at);
    }

    pub(super) fn send(&mut self, pipe: PipeId, way: Way, arrive: impl FnOnce(&mut Self) + 'static) {
        let latency_ms = self.latency_ms();
        let earliest = self.moment_in(latency_ms);
        self.stall(pipe, way, earliest);
        self.arrive_at(self.pipes[pipe].clear_at[way as usize], pipe, arrive);
    }

    /// Sends beside the ordered stream, so that later messages may come first.
    pub(super) fn send_aside(&mut self, pipe: PipeId, way: Way, arrive: impl FnOnce(&mut Self) + 'static) {
        let time = self.moment_in(50..3000).max(self.pipes[pipe].clear_at[way as usize]);
        self.arrive_at(time, pipe, arrive);
    }

    fn arrive_at(&mut self, time: Instant, pipe: PipeId, arrive: impl FnOnce(&mut Self) + 'static) {
        self.at(time, move |world| {
            if world.pipes[pipe].open {
                arrive(world);
            }
        });
    }
}
