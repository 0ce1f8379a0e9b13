//! A UDP proxy that stands for the network between one relay and its center.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::net::UdpSocket;

#[derive(Clone, Copy)]
pub(crate) struct Conditions {
    pub(crate) center: SocketAddr,
    pub(crate) loss: f64,
    pub(crate) one_way_delay: Duration,
    pub(crate) max_payload_bytes: usize,
    /// Nothing passes once this many more have.
    pub(crate) bytes_left: usize,
}

impl Conditions {
    pub(crate) fn perfect(center: SocketAddr) -> Self {
        Self {
            center,
            loss: 0.0,
            one_way_delay: Duration::ZERO,
            max_payload_bytes: usize::MAX,
            bytes_left: usize::MAX,
        }
    }
}

pub(crate) struct Path {
    pub(crate) address: String,
    conditions: Arc<Mutex<Conditions>>,
}

impl Path {
    pub(crate) async fn new(conditions: Conditions) -> Self {
        let socket = Arc::new(UdpSocket::bind("127.0.0.1:0").await.unwrap());
        let address = socket.local_addr().unwrap().to_string();
        let mut centers = vec![conditions.center];
        let conditions = Arc::new(Mutex::new(conditions));
        let path = Self { address, conditions: conditions.clone() };
        tokio::spawn(async move {
            let mut random = fastrand::Rng::with_seed(7);
            let (mut relay, mut buffer) = (None, vec![0; 1 << 16]);
            while let Ok((size, from)) = socket.recv_from(&mut buffer).await {
                let now = {
                    let mut conditions = conditions.lock().unwrap();
                    conditions.bytes_left = conditions.bytes_left.saturating_sub(size);
                    *conditions
                };
                if !centers.contains(&now.center) {
                    centers.push(now.center);
                }
                let to = if from == now.center {
                    relay
                } else if centers.contains(&from) {
                    None
                } else {
                    relay = Some(from);
                    Some(now.center)
                };
                let Some(to) = to.filter(|_| {
                    size <= now.max_payload_bytes.min(now.bytes_left) && random.f64() >= now.loss
                }) else {
                    continue;
                };
                let (socket, packet) = (socket.clone(), buffer[..size].to_vec());
                tokio::spawn(async move {
                    if !now.one_way_delay.is_zero() {
                        tokio::time::sleep(now.one_way_delay).await;
                    }
                    socket.send_to(&packet, to).await
                });
            }
        });
        path
    }

    pub(crate) fn change(&self, change: impl FnOnce(&mut Conditions)) {
        change(&mut self.conditions.lock().unwrap());
    }
}
