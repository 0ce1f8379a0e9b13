//! Which transport each edge uses.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Transport {
    WebSocket,
    Sse,
    LongPoll,
}

const NAMES: [(&str, Transport); 3] =
    [("ws", Transport::WebSocket), ("sse", Transport::Sse), ("poll", Transport::LongPoll)];

/// A weight for each transport, as in `ws=80,sse=10,poll=10`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Mix([u16; 3]);

impl Mix {
    pub(crate) const WEBSOCKET: Self = Self([1, 0, 0]);

    pub(crate) fn transport_of(self, edge: u32) -> Transport {
        // Multiples of the golden ratio spread evenly over any range and any stride, so every relay and
        // every generator gets the same mix.
        let fraction = u64::from(edge.wrapping_mul(0x9e37_79b9));
        let [websocket, sse, poll] = self.0.map(u64::from);
        match (fraction * (websocket + sse + poll)) >> 32 {
            point if point < websocket => Transport::WebSocket,
            point if point < websocket + sse => Transport::Sse,
            _ => Transport::LongPoll,
        }
    }

    pub(crate) fn is_websocket_only(self) -> bool {
        matches!(self.0, [_, 0, 0])
    }

    /// An SSE edge has a second connection for its acks.
    pub(crate) fn sockets_for(self, edges: u64) -> u64 {
        let total: u64 = self.0.iter().copied().map(u64::from).sum();
        edges + (edges * u64::from(self.0[1])).div_ceil(total)
    }
}

impl FromStr for Mix {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut weights = [0; 3];
        for entry in text.split(',') {
            let (name, weight) = entry.split_once('=').unwrap_or((entry, "1"));
            let known = NAMES.iter().position(|(known, _)| name.trim().eq_ignore_ascii_case(known));
            let index = known.ok_or_else(|| format!("{name:?} is not a transport: write ws, sse or poll"))?;
            weights[index] =
                weight.trim().parse().map_err(|_| format!("{weight:?} is not a weight from 0 to 65535"))?;
        }
        if weights == [0; 3] {
            Err("at least one weight must be above zero".into())
        } else {
            Ok(Self(weights))
        }
    }
}

impl fmt::Display for Mix {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let used: Vec<_> = NAMES.iter().zip(self.0).filter(|(_, weight)| *weight > 0).collect();
        if let [((name, _), _)] = used[..] {
            return formatter.write_str(name);
        }
        let entries: Vec<_> = used.iter().map(|((name, _), weight)| format!("{name}={weight}")).collect();
        formatter.write_str(&entries.join(","))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_relay_gets_the_stated_mix() {
        let mix: Mix = "ws=80, SSE=15,poll=5".parse().unwrap();
        for relay in 0..24 {
            let transports: Vec<_> = (0..1000).map(|n| mix.transport_of(n * 24 + relay)).collect();
            for ((_, transport), expected) in NAMES.iter().zip([800, 150, 50]) {
                let count = transports.iter().filter(|used| *used == transport).count();
                assert!(count.abs_diff(expected) <= 10, "{count} edges on {transport:?}");
            }
        }
    }
}
